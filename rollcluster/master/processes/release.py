"""One version of the app: where its code is, its text, and the template that forks its workers."""

import asyncio
import logging
import math
import os
import socket
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from rollcluster.common.background import spawn
from rollcluster.control.model import Identity
from rollcluster.logs.writer import LogWriter
from rollcluster.master.identity import Fingerprint, as_revision, identify, with_edits
from rollcluster.master.processes.adoption import RunningHooks, RunningRelease, RunningTemplate
from rollcluster.master.processes.children import Children
from rollcluster.master.processes.driver import Driver
from rollcluster.master.processes.hook_relay import HookRelay
from rollcluster.master.processes.sources import KeptSources
from rollcluster.master.processes.template import ReleaseError, TemplateProcess
from rollcluster.master.rollout import events as e
from rollcluster.settings import FixedSettings, Settings
from rollcluster.wire import template as wire
from rollcluster.wire.base import Message
from rollcluster.wire.messages import Interface, Logged

log = logging.getLogger("rollcluster")

LEAST_START_LIMIT = 60
_RESTORE_AFTER = 0.2  # keeps a template that dies at once from spinning


@dataclass(frozen=True)
class ReleaseSetup:
    """What all releases of a cluster share."""

    launch: wire.Launch
    cluster: str
    address: str
    fixed: FixedSettings
    children: Children
    driver: Driver
    log_writer: LogWriter
    hooks: HookRelay = field(default_factory=HookRelay)
    source_directories: set[str] = field(default_factory=lambda: {"."})  # from the app's directory


class Release:
    """Symlinks and files are read once, so that a crashed worker returns to the same code."""

    def __init__(
        self, setup: ReleaseSetup, generation: int, settings: Settings, last: "Release | None"
    ) -> None:
        """`settings` and what is taken from the `last` release hold until this one's are known."""
        self.id = uuid.uuid4().hex
        self.generation = generation
        self.settings = settings
        self.interface: Interface | None = last.interface if last else None
        self.imported: wire.Imported | None = None
        self.template: TemplateProcess | None = None
        self.preloads: bool = last.preloads if last else settings.preload == "always"
        self._setup = setup
        self._launch = _resolved(setup.launch)
        self._python_path = _resolved_python_path(self._launch.directory)
        self.identity = Identity(self._launch.directory)
        self.fingerprint = Fingerprint(self.identity, {})
        self.is_first_start = last is None  # until it serves
        self._in_loop = False
        self._start_seconds: float | None = None  # its slowest
        self._last_start_seconds: float | None = last._start_seconds if last else None
        self._sources = KeptSources()
        self._last_sources: KeptSources | None = last._sources if last else None
        self._restoring = asyncio.Lock()
        self._keeping = asyncio.Lock()
        self._is_retired = False

    @property
    def pools(self) -> Mapping[str, int]:
        return self.imported.pools if self.imported else {}

    @property
    def serves_http(self) -> bool:
        return self._launch.serves_http

    @property
    def start_limit(self) -> float:
        """For an import, and again for a startup. A first start has no release to keep waiting."""
        known = [each for each in (self._start_seconds, self._last_start_seconds) if each]
        if self.settings.ready_timeout or not known:
            return self.settings.ready_timeout or math.inf
        return max(LEAST_START_LIMIT, self.settings.timeout, math.ceil(3 * max(known)))

    def note_start(self, seconds: float) -> None:
        self._start_seconds = max(self._start_seconds or 0, seconds)

    async def load(
        self,
        on_identified: Callable[[Identity], None],
        import_ahead: Callable[[], Awaitable[wire.Imported]],
    ) -> wire.Imported:
        """The first import, in the template or by `import_ahead`. Raises ReleaseError."""
        directory = self._launch.directory
        on_disk = await asyncio.to_thread(identify, directory)
        on_identified(on_disk)
        await asyncio.to_thread(self._sources.begin, self._last_sources)
        imported = await self._import_as_needed(import_ahead)
        self.imported, self.settings = imported, imported.settings
        self._last_sources = None
        revision = as_revision(imported.revision) or await asyncio.to_thread(
            with_edits, on_disk, imported.sources
        )
        self.identity = Identity(directory, revision)
        self.fingerprint = Fingerprint(on_disk, {})
        on_identified(self.identity)
        await self.keep_sources(imported.sources, {})
        return imported

    async def load_again(self, generation: int) -> wire.Imported:
        """For a rollback to a release whose template was kept."""
        assert self.imported
        self.generation, self._is_retired = generation, False
        await self._restore_template()
        return self.imported

    async def is_intact(self) -> bool:
        """Whether its directory still holds it."""
        return await asyncio.to_thread(self.fingerprint.is_intact)

    async def keep_sources(self, loaded: dict[str, str], served: wire.KeptModules) -> None:
        """Take in the modules that a process has loaded, of which we had `served` it some.

        Raises ReleaseError if the disk may have given it other code than this release's.
        """
        self._setup.source_directories.update(
            os.path.relpath(os.path.dirname(path), self._launch.directory) for path in loaded
        )
        async with self._keeping:
            await asyncio.to_thread(self._add_sources, loaded)
        changed = await asyncio.to_thread(self._sources.changed, loaded.keys() - served)
        if changed and not self.is_first_start:  # then nothing better is there to serve
            reason = f"{min(changed)} changed during the import; reload once the files are in place"
            raise ReleaseError(e.Failure(reason, cause="code"))

    async def fork(self, age: int, fds: Sequence[int]) -> tuple[TemplateProcess, wire.KeptModules]:
        """Have a worker forked. Returns who was asked, and what it is to import from memory."""
        await self._restore_template()
        kept = await self._changed_sources()
        if (template := self.template) is None:
            raise ReleaseError(e.Failure(f"the template of generation {self.generation} has ended"))
        template.peer.send(wire.Fork(self.generation, age, self._in_loop, kept), fds)
        return template, kept

    def learn_interface(self, interface: Interface | None) -> None:
        self.interface = interface or self.interface

    def retire(self) -> None:
        """It has no workers to start. Its template stays, but is not restored if it dies."""
        self._is_retired = True

    def dismiss(self) -> None:
        self.retire()
        if template := self.template:
            self.template = None
            if template is not self._setup.hooks.lasting:
                template.dismiss(self.settings.graceful_timeout + self.settings.keep_alive)

    def hand_over(self) -> RunningRelease:
        assert self.imported
        return RunningRelease(
            id=self.id,
            launch=self._launch,
            python_path=self._python_path,
            imported=self.imported,
            in_loop=self._in_loop,
            start_seconds=self._start_seconds,
            sources=self._sources.files,
            identity=self.identity,
            fingerprint=self.fingerprint,
            template=self.template.hand_over() if self.template else None,
            hooks=self._setup.hooks.hand_over(self.template),
        )

    def adopt(self, running: RunningRelease) -> None:
        self._launch, self._python_path = running.launch, running.python_path
        self.imported, self.settings = running.imported, running.imported.settings
        self.identity, self.fingerprint = running.identity, running.fingerprint
        self.id, self._in_loop = running.id, running.in_loop
        self._sources, self.is_first_start = KeptSources(running.sources), False
        self._start_seconds = running.start_seconds
        self.preloads = self.settings.preload == "always"
        if running.template:
            self._keep(self._adopt_template(running.template))
        if running.hooks != RunningHooks():  # only the release that serves has them
            staying = running.hooks.other_template
            other = self._adopt_template(staying) if staying else None
            self._setup.hooks.adopt(running.hooks, self.template, other)

    def _adopt_template(self, running: RunningTemplate) -> TemplateProcess:
        sock = socket.socket(fileno=running.channel)
        return TemplateProcess(self._setup.children, running.pid, sock, self._hear)

    async def _import_as_needed(
        self, import_ahead: Callable[[], Awaitable[wire.Imported]]
    ) -> wire.Imported:
        """Only an import tells if the app needs an event loop, or if a script asks for preload."""
        try:
            imported = await self._import(import_ahead, is_preload_known=self._launch.is_program)
        except ReleaseError as error:
            if error.failure.cause != "loop" or self._in_loop or self.preloads:
                raise
            self._in_loop = True
            return await self._import_as_needed(import_ahead)
        if (imported.settings.preload == "always") == self.preloads:
            return imported
        self.preloads = not self.preloads
        self.dismiss()
        self._is_retired = False
        return await self._import(import_ahead, is_preload_known=True)

    async def _import(
        self, import_ahead: Callable[[], Awaitable[wire.Imported]], *, is_preload_known: bool
    ) -> wire.Imported:
        if self.template is None:
            imported = await self._start_template(self.preloads if is_preload_known else None)
            self.preloads = imported is not None
            if imported:
                return imported
        return await import_ahead()

    async def _start_template(self, preload: bool | None) -> wire.Imported | None:
        setup, directory = self._setup, self._launch.directory
        environ = {**os.environ, "PWD": directory}
        if self._python_path:
            environ["PYTHONPATH"] = self._python_path
        order = wire.Configure(
            launch=self._launch,
            generation=self.generation,
            release=self.id,
            cluster=setup.cluster,
            address=setup.address,
            files=self.imported.files if self.imported else {},
            likely_interface=self.interface,
            fixed=setup.fixed,
            preload=preload,
            in_loop=self._in_loop,
            kept=await self._changed_sources(),
            source_directories=[os.path.join(directory, each) for each in setup.source_directories],
            addresses=setup.hooks.addresses,
            is_restored=self.imported is not None,
        )
        began = time.monotonic()
        template = TemplateProcess.start(setup.children, self._launch, environ, self._hear)
        configured = await template.load(order, self.start_limit)
        if configured.imported:
            self.note_start(time.monotonic() - began)
        if configured.hooks:
            setup.hooks.add(template, configured.hooks)
        self._keep(template)
        return configured.imported

    def _keep(self, template: TemplateProcess) -> None:
        self.template = template
        template.peer.take_over(on_close=lambda: self._lose(template))
        if self._is_retired:
            self.dismiss()
        elif template.peer.closed:
            self._lose(template)

    def _lose(self, template: TemplateProcess) -> None:
        if self.template is template:
            self.template = None
            spawn(self._restore_template_soon())

    async def _restore_template_soon(self) -> None:
        """While the disk most likely still holds what is not kept, such as its virtualenv."""
        await asyncio.sleep(_RESTORE_AFTER)
        if self._is_retired or self.imported is None:
            return
        log.warning("the template of generation %d died; starting another", self.generation)
        try:
            await self._restore_template()
        except ReleaseError as error:
            log.error("the template failed: %s%s", error.failure.reason, error.failure.below)

    async def _restore_template(self) -> None:
        async with self._restoring:
            if self.template is None and not self._is_retired:
                await self._start_template(self.preloads)

    async def _changed_sources(self) -> wire.KeptModules:
        return await asyncio.to_thread(self._sources.changed) if self._sources.files else {}

    def _add_sources(self, loaded: dict[str, str]) -> None:
        self._sources.add(loaded)
        known = self.fingerprint
        new = loaded.keys() - known.sources
        added = Fingerprint.take(known.identity, new, self._sources.began_ns)
        self.fingerprint = Fingerprint(known.identity, known.sources | added.sources)

    def _hear(self, template: TemplateProcess, message: Message) -> None:
        if isinstance(message, Logged):
            self._setup.log_writer.put(message, template.pid, "template", self.generation)


def _resolved(launch: wire.Launch) -> wire.Launch:
    return msgspec.structs.replace(
        launch,
        directory=os.path.realpath(launch.directory),
        python=resolve_directory(launch.python),
        target=resolve_directory(launch.target) if launch.kind == "script" else launch.target,
    )


def _resolved_python_path(directory: str) -> str | None:
    if paths := os.environ.get("PYTHONPATH"):
        entries = (os.path.join(directory, path) for path in paths.split(os.pathsep))
        return os.pathsep.join(map(os.path.realpath, entries))
    return None


def resolve_directory(path: str) -> str:
    """Keep the last link: a virtualenv's python is one, and is found by its own path."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
