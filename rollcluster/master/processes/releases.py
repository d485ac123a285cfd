"""The release that serves, the one that is rolling out, and the one to which a rollback goes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from msgspec import Struct, structs

from rollcluster.common.background import spawn
from rollcluster.config.cpus import usable_cpus
from rollcluster.control.model import LastChange, RollbackStatus
from rollcluster.errors import ConfigError
from rollcluster.master.history import RolloutRecord
from rollcluster.master.identity import ReleaseRecord, settings_checksum
from rollcluster.master.processes.adoption import RunningHooks, RunningRelease
from rollcluster.master.processes.driver import failure_of
from rollcluster.master.processes.memory import has_room_for_successors
from rollcluster.master.processes.release import Release, ReleaseSetup
from rollcluster.master.processes.template import ReleaseError
from rollcluster.master.processes.workers import Workers
from rollcluster.master.rollout import events as e
from rollcluster.settings import Settings
from rollcluster.wire.template import Imported

log = logging.getLogger("rollcluster")

_EXIT_WAIT = 1.0
_EARLIER_KEPT = 5
_NO_PREVIOUS = "there is no previous release to return to"


class Previous(Struct, frozen=True, kw_only=True):
    """The last release whose code or settings differ from those that serve."""

    record: ReleaseRecord
    replaced: float  # since the epoch
    by_rollback: bool
    kept_until: float  # its template is dismissed then
    earlier: tuple[ReleaseRecord, ...] = ()  # those that served before it, newest first


class Releases:
    def __init__(
        self,
        setup: ReleaseSetup,
        settings: Settings,
        run_hooks: Callable[[Release, RolloutRecord], Awaitable[None]],
        make_plan: Callable[[int, Imported], e.Plan],
    ) -> None:
        self.current: Release | None = None
        self.previous: Previous | None = None
        self.serving: ReleaseRecord | None = None  # `current`, or what served before a restart
        self.kept: Release | None = None  # the previous one, while it has its template
        self.returning_to: ReleaseRecord | None = None  # in the rollback that was last asked for
        self._coming: Release | None = None
        self._loading: asyncio.Task[None] | None = None
        self._setup = setup
        self._first_settings = settings
        self._run_hooks = run_hooks
        self._make_plan = make_plan

    @property
    def settings(self) -> Settings:
        """Those of the release that serves."""
        return self.current.settings if self.current else self._first_settings

    @property
    def is_loading(self) -> bool:
        return self._coming is not None

    def __iter__(self) -> Iterator[Release]:
        """Those that may have workers started. The one that serves comes last."""
        return (release for release in (self._coming, self.current) if release)

    def __getitem__(self, generation: int) -> Release:
        return {release.generation: release for release in self}[generation]

    def adopt(
        self, generation: int, running: RunningRelease, kept: RunningRelease | None
    ) -> Release:
        self.current = Release(self._setup, generation, self._first_settings, None)
        self.current.adopt(running)
        if kept and self.previous:
            self.kept = Release(self._setup, self.previous.record.generation, self.settings, None)
            self.kept.adopt(structs.replace(kept, hooks=RunningHooks()))
            self.kept.retire()
        return self.current

    def load(self, record: RolloutRecord, workers: Workers, wanted: int) -> None:
        """Bring a release to where its workers can start, and post how that went.

        `wanted` is how many workers the serving release has that do not stop first.
        """
        if self._coming:
            record.note(f"importing generation {record.generation} again")
        elif record.kind == "rollback" and (earlier := self.returning_to):
            self._coming = self._kept_for(earlier) or self._recreate(earlier, record.generation)
            record.set_release(earlier.identity)
            record.note(f"returning to generation {earlier.generation}")
        else:
            self._coming = Release(self._setup, record.generation, self.settings, self.current)
            record.note(f"importing generation {record.generation}")
        self._loading = spawn(self._load(self._coming, record, workers, wanted))

    def take_over(self, *, is_rollback: bool) -> None:
        """The coming release serves now."""
        assert self._coming
        retired, self.current, self._coming = self.current, self._coming, None
        last, self.serving = self.serving, _record_of(self.current)
        self.current.is_first_start = False
        self._setup.children.set_grace(self.settings.graceful_timeout)
        if last and not last.is_same(self.serving):
            self.previous = Previous(
                earlier=tuple(
                    each
                    for each in self._past()
                    if not each.is_same(self.serving) and not each.is_same(last)
                )[:_EARLIER_KEPT],
                record=last,
                replaced=time.time(),
                by_rollback=is_rollback,
                kept_until=time.monotonic() + self.settings.keep_previous,
            )
            retired, self.kept = self.kept, retired
        if retired and retired is not self.current:
            retired.dismiss()
        if self.kept:
            self.kept.retire()
        self.tick()

    def refuse(self) -> None:
        """The coming release has failed."""
        refused, self._coming = self._coming, None
        if self._loading:
            self._loading.cancel()
        if refused and refused is self.kept:
            refused.retire()
        elif refused:
            refused.dismiss()

    def tick(self) -> None:
        if self.kept and self.kept is not self._coming and not self._usable_kept():
            self.kept.dismiss()
            self.kept = None

    def last_change(self) -> LastChange | None:
        if (previous := self.previous) is None:
            return None
        return LastChange(
            time=previous.replaced,
            was_rollback=previous.by_rollback,
            previous=previous.record.identity,
            previous_code=previous.record.code,
        )

    def find_past(self, name: str | None) -> ReleaseRecord:
        """The newest of that name, or else the previous release. Raises ConfigError."""
        past = self._past()
        for each in past:
            if name is None or each.identity.is_named(name):
                return each
        if not past:
            raise ConfigError(f"cannot roll back: {_NO_PREVIOUS}")
        known = ", ".join(dict.fromkeys(each.identity.name for each in past))
        raise ConfigError(
            f"cannot roll back: no earlier release is named {name!r}; there are {known}"
        )

    async def refusal_of(self, earlier: ReleaseRecord) -> str | None:
        """Why a rollback to it is not possible."""
        is_intact = await asyncio.to_thread(earlier.fingerprint.is_intact)
        if is_intact or self._kept_for(earlier):
            return None
        return (
            f"the files of generation {earlier.generation} in {earlier.identity.directory} "
            "have been changed or removed, and its template is gone; put them back and "
            "reload, and from now on set keep_previous or give each release a directory"
        )

    async def rollback_status(self) -> RollbackStatus:
        if (previous := self.previous) is None:
            return RollbackStatus(refusal=_NO_PREVIOUS)
        kept_until = time.time() + previous.kept_until - time.monotonic()
        named = [each for each in previous.earlier if self.find_past(each.identity.name) is each]
        return RollbackStatus(
            release=previous.record.identity,
            generation=previous.record.generation,
            kept_until=kept_until if self._kept_for(previous.record) else None,
            refusal=await self.refusal_of(previous.record),
            earlier=tuple([each.identity for each in named if not await self.refusal_of(each)]),
        )

    def with_templates(self) -> list[Release]:
        releases = dict.fromkeys([self.kept, *self])
        return [release for release in releases if release and release.template]

    async def dismiss_all(self) -> None:
        exits = [r.template.exited for r in self.with_templates() if r.template]
        for release in *self.with_templates(), *self:
            release.dismiss()
        if exits:
            await asyncio.wait(exits, timeout=_EXIT_WAIT)

    def _past(self) -> list[ReleaseRecord]:
        return [self.previous.record, *self.previous.earlier] if self.previous else []

    def _kept_for(self, earlier: ReleaseRecord) -> Release | None:
        return self._usable_kept() if self.previous and earlier is self.previous.record else None

    def _usable_kept(self) -> Release | None:
        """A restart may have changed the fixed settings, which a template cannot take up."""
        kept, previous = self.kept, self.previous
        if kept and previous and kept.template and kept.settings.fixed() == self._setup.fixed:
            return kept if time.monotonic() < previous.kept_until else None
        return None

    def _recreate(self, earlier: ReleaseRecord, generation: int) -> Release:
        """A release that will be imported from that one's directory, with its settings files."""
        assert self.current
        release, model = (
            Release(self._setup, generation, self.settings, None),
            self.current.hand_over(),
        )
        release.adopt(
            structs.replace(
                model,
                id=release.id,
                launch=earlier.launch,
                python_path=earlier.python_path,
                imported=structs.replace(model.imported, files=earlier.files),
                in_loop=False,
                sources={},
                template=None,
                hooks=RunningHooks(),
            )
        )
        return release

    async def _confirm_return(self, release: Release) -> None:
        """A rollback must bring the code that it has named, and not what serves already."""
        assert self.returning_to and self.serving  # noqa: PT018
        earlier = self.returning_to
        if not await asyncio.to_thread(earlier.fingerprint.is_intact):
            reason = f"the files in {earlier.identity.directory} changed during the rollback"
            raise ReleaseError(e.Failure(reason, cause="code"))
        if _record_of(release).is_same(self.serving):
            reason = f"{earlier.identity.directory} now gives the code and settings that serve"
            raise ReleaseError(e.Failure(reason, cause="code"))

    async def _load(
        self, release: Release, record: RolloutRecord, workers: Workers, wanted: int
    ) -> None:
        try:
            together = await has_room_for_successors(worker.pid for worker in workers)
            if not together:
                record.note("memory is short, so each worker leaves before the next one starts")
            count = self._spares_to_fork(wanted) if together else 1
            if release is self.kept:
                imported = await release.load_again(record.generation)
                plan = e.Plan(record.generation, imported.pools)
            else:
                imported = await release.load(
                    record.set_release, lambda: workers.import_ahead(release, count)
                )
                plan = await self._prepare(release, imported, record, workers)
        except ReleaseError as error:
            self._setup.driver.post(e.LoadFailed(record.generation, error.failure))
        except OSError as error:
            self._setup.driver.post(e.LoadFailed(record.generation, failure_of(error)))
        except Exception as error:
            log.exception("loading generation %d failed", record.generation)
            self._setup.driver.post(e.LoadFailed(record.generation, failure_of(error)))
        else:
            plan = replace(plan, stop_first=imported.settings.stop_first, together=together)
            self._setup.driver.post(e.Loaded(plan))

    def _spares_to_fork(self, wanted: int) -> int:
        """A guess, since only an import tells. Any further workers import when their turn comes."""
        if self.current:
            return 1 if self.settings.canary else max(wanted, 1)
        return (self.settings.workers or usable_cpus()) if self._setup.launch.serves_http else 1

    async def _prepare(
        self, release: Release, imported: Imported, record: RolloutRecord, workers: Workers
    ) -> e.Plan:
        if imported.serves_http != self._setup.launch.serves_http:
            reason = "to add or remove the web app, stop and start again"
            raise ReleaseError(e.Failure(reason, cause="code"))
        for note in imported.notes:
            log.info("%s", note)
        for warning in imported.warnings:
            log.warning("%s", warning)
            record.note(warning)
        plan = self._make_plan(record.generation, imported)
        if release.preloads:
            workers.dismiss_spares()  # of a script that has only now asked for preload
        elif self.current is None or self.current.pools != release.pools:
            await workers.trim_spares(sum(plan.sizes.values()))
        if record.kind == "rollback":  # with no hook, no pause and no canary
            await self._confirm_return(release)
            return e.Plan(record.generation, imported.pools)
        if imported.has_before_release:
            await self._run_hooks(release, record)
        if self.current is None:
            log.info("master starting %d workers", sum(imported.pools.values()))
        return plan


def _record_of(release: Release) -> ReleaseRecord:
    running = release.hand_over()
    return ReleaseRecord(
        generation=release.generation,
        identity=release.identity,
        fingerprint=release.fingerprint,
        launch=running.launch,
        python_path=running.python_path,
        files=running.imported.files,
        settings=settings_checksum(release.settings, running.imported.files),
    )
