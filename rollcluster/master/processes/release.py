"""One version of the app: where its code is, its text, and the template that forks its workers."""

import asyncio
import logging
import math
import os
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from rollcluster.common.background import spawn
from rollcluster.control.model import Identity
from rollcluster.master.identity import (
    Fingerprint,
    ReleaseRecord,
    as_revision,
    identify,
    settings_checksum,
    with_edits,
)
from rollcluster.master.ipc import address_of
from rollcluster.master.processes.adoption import RunningRelease
from rollcluster.master.processes.failures import ReleaseError
from rollcluster.master.processes.sources import KeptSources
from rollcluster.master.processes.template import TemplateProcess
from rollcluster.master.processes.templates import Templates
from rollcluster.settings import Settings
from rollcluster.wire import template as wire
from rollcluster.wire.messages import Interface

log = logging.getLogger("rollcluster")

LEAST_START_LIMIT = 60

ImportAhead = Callable[[], Awaitable[wire.Imported]]


class Release:
    """Symlinks and files are read once, so that a crashed worker returns to the same code."""

    def __init__(
        self,
        templates: Templates,
        generation: int,
        last: "Release | None",
        earlier: ReleaseRecord | None = None,
    ) -> None:
        """It is what the disk has now, or else an `earlier` one, with the settings files it had.

        What it takes from the `last` release holds until its own import has ended.
        """
        self.id = uuid.uuid4().hex
        self.generation = generation
        self.launch = earlier.launch if earlier else _resolved(templates.resources.launch)
        self.identity = Identity(self.launch.directory)
        self.settings: Settings = last.settings if last else templates.resources.settings
        self.interface: Interface | None = last.interface if last else None
        self.imported: wire.Imported | None = None
        self.preloads = self.settings.preload == "always"
        self.is_first_start = not (last or earlier)  # until it serves
        self._templates = templates
        self._template: TemplateProcess | None = None
        self._python_path = earlier.python_path if earlier else _python_path(self.launch.directory)
        self._files = earlier.files if earlier else None
        self._on_disk = self.identity  # with no revision from the environment, and no edits
        self._in_loop = False
        self._start_seconds = 0.0  # its slowest
        self._last_start_seconds: float = last._start_seconds if last else 0
        self._sources = KeptSources()
        self._last_modules: dict[str, str] = last._sources.names() if last else {}
        self._restoring = asyncio.Lock()
        self._is_dismissed = False

    @property
    def template(self) -> TemplateProcess | None:
        return self._template if self._template and self._template.takes_orders else None

    @property
    def fingerprint(self) -> Fingerprint:
        files = self._sources.files.items()
        return Fingerprint(self._on_disk, {path: f.source if f else None for path, f in files})

    @property
    def start_limit(self) -> float:
        """For an import, and again for a startup. A first start has no release to keep waiting."""
        slowest = max(self._start_seconds, self._last_start_seconds)
        if self.settings.ready_timeout or not slowest:
            return self.settings.ready_timeout or math.inf
        return max(LEAST_START_LIMIT, self.settings.timeout, math.ceil(3 * slowest))

    def note_start(self, seconds: float, interface: Interface | None = None) -> None:
        self._start_seconds = max(self._start_seconds, seconds)
        self.interface = interface or self.interface

    def record(self) -> ReleaseRecord:
        assert self._files is not None
        return ReleaseRecord(
            generation=self.generation,
            identity=self.identity,
            fingerprint=self.fingerprint,
            launch=self.launch,
            python_path=self._python_path,
            files=self._files,
            settings=settings_checksum(self.settings, self._files),
        )

    async def load(
        self, on_identified: Callable[[Identity], None], import_ahead: ImportAhead
    ) -> wire.Imported:
        """The first import, in the template or by `import_ahead`. Raises ReleaseError."""
        self._on_disk = await asyncio.to_thread(identify, self.launch.directory)
        on_identified(self._on_disk)
        await self._sources.begin(self._last_modules)
        imported = await self._import_as_needed(import_ahead)
        self.imported, self.settings, self._files = imported, imported.settings, imported.files
        revision = as_revision(imported.revision) or await asyncio.to_thread(
            with_edits, self._on_disk, imported.sources
        )
        self.identity = Identity(self.launch.directory, revision)
        on_identified(self.identity)
        await self.keep_sources(imported.sources, {})
        return imported

    async def keep_sources(self, loaded: dict[str, str], served: wire.KeptModules) -> None:
        """Take in the modules that a process has loaded, of which we had `served` it some.

        Raises ReleaseError if the disk may have given it other code than this release's.
        """
        self._templates.source_directories.update(
            os.path.relpath(os.path.dirname(path), self.launch.directory) for path in loaded
        )
        await self._sources.add(loaded)
        changed = await self._sources.changed(loaded.keys() - served)
        if changed and not self.is_first_start:  # then nothing better is there to serve
            raise ReleaseError(
                f"{min(changed)} changed during the import; reload once the files are in place"
            )

    async def fork(self, age: int, fds: Sequence[int]) -> wire.KeptModules:
        """Have a worker forked. Returns what it is to import from memory."""
        await self._restore_template()
        kept = await self._sources.changed(self._sources.files)
        if (template := self.template) is None:
            raise ReleaseError(f"the template of generation {self.generation} has ended")
        template.peer.send(wire.Fork(self.generation, age, self._in_loop, kept), fds)
        return kept

    def tick(self) -> None:
        """Replace a dead template while the disk most likely still has its virtualenv."""
        template = self._template
        if self.imported and template and template.peer.closed and not template.is_dismissed:
            self._template = None
            log.warning("the template of generation %d died; starting another", self.generation)
            spawn(self._try_to_restore_template())

    def dismiss(self) -> None:
        self._is_dismissed = True
        self._drop_template()

    def hand_over(self) -> RunningRelease:
        assert self.imported
        return RunningRelease(
            record=self.record(),
            id=self.id,
            imported=self.imported,
            in_loop=self._in_loop,
            start_seconds=self._start_seconds,
            sources=self._sources.files,
            template=self.template.pid if self.template else None,
        )

    @classmethod
    def adopt(cls, templates: Templates, running: RunningRelease) -> "Release":
        record, imported = running.record, running.imported
        release = cls(templates, record.generation, None, record)
        release.id, release.identity = running.id, record.identity
        release.imported, release.settings = imported, imported.settings
        release.preloads = imported.settings.preload == "always"
        release._on_disk, release._sources.files = record.fingerprint.identity, running.sources
        release._in_loop, release._start_seconds = running.in_loop, running.start_seconds
        release._template = next((t for t in templates if t.pid == running.template), None)
        return release

    async def _import_as_needed(self, import_ahead: ImportAhead) -> wire.Imported:
        """Only an import tells if the app needs an event loop, or if a script asks for preload."""
        try:
            imported = await self._import(import_ahead, is_preload_known=self.launch.is_program)
        except ReleaseError as error:
            if error.failure.cause != "loop" or self._in_loop or self.preloads:
                raise
            self._in_loop = True
            return await self._import_as_needed(import_ahead)
        if (imported.settings.preload == "always") == self.preloads:
            return imported
        self.preloads = not self.preloads
        self._drop_template()
        return await self._import(import_ahead, is_preload_known=True)

    async def _import(self, import_ahead: ImportAhead, *, is_preload_known: bool) -> wire.Imported:
        if self.template is None:
            imported = await self._start_template(self.preloads if is_preload_known else None)
            self.preloads = imported is not None
            if imported:
                return imported
        return await import_ahead()

    async def _start_template(self, preload: bool | None) -> wire.Imported | None:
        templates, resources = self._templates, self._templates.resources
        order = wire.Configure(
            launch=self.launch,
            generation=self.generation,
            release=self.id,
            cluster=resources.registration.name,
            address=address_of(resources.ipc_listener),
            files=self._files or {},
            likely_interface=self.interface,
            fixed=resources.settings.fixed(),
            preload=preload,
            in_loop=self._in_loop,
            kept=await self._sources.changed(self._sources.files),
            source_directories=[
                os.path.join(self.launch.directory, each) for each in templates.source_directories
            ],
            addresses=templates.addresses,
            is_restored=self._files is not None,
        )
        began = time.monotonic()
        self._template, imported = await templates.start(order, self._python_path, self.start_limit)
        if imported:
            self.note_start(time.monotonic() - began)
        if self._is_dismissed:
            self._drop_template()
        return imported

    def _drop_template(self) -> None:
        template, self._template = self._template, None
        if template and not (template.hooks and template.hooks.stays):
            template.dismiss(self.settings.graceful_timeout + self.settings.keep_alive)

    async def _restore_template(self) -> None:
        async with self._restoring:
            if self.template is None and not self._is_dismissed:
                await self._start_template(self.preloads)

    async def _try_to_restore_template(self) -> None:
        try:
            await self._restore_template()
        except ReleaseError as error:
            log.error("the template failed: %s%s", error.failure.reason, error.failure.below)


def _resolved(launch: wire.Launch) -> wire.Launch:
    return msgspec.structs.replace(
        launch,
        directory=os.path.realpath(launch.directory),
        python=resolve_directory(launch.python),
        target=resolve_directory(launch.target) if launch.kind == "script" else launch.target,
    )


def _python_path(directory: str) -> str | None:
    """With its symlinks resolved."""
    if paths := os.environ.get("PYTHONPATH"):
        entries = (os.path.join(directory, path) for path in paths.split(os.pathsep))
        return os.pathsep.join(map(os.path.realpath, entries))
    return None


def resolve_directory(path: str) -> str:
    """Keep the last link: a virtualenv's python is one, and is found by its own path."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
