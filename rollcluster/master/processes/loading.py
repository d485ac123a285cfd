"""The first stage of a rollout: brings a release to where its workers can start."""

import logging
from dataclasses import replace

from rollcluster.config.cpus import usable_cpus
from rollcluster.master.history import RolloutRecord
from rollcluster.master.processes.failures import ReleaseError
from rollcluster.master.processes.memory import has_room_for_successors
from rollcluster.master.processes.release import Release
from rollcluster.master.processes.releases import Releases
from rollcluster.master.processes.workers import Workers
from rollcluster.master.rollout.actions import Plan
from rollcluster.wire.template import Imported

log = logging.getLogger("rollcluster")


class Loader:
    def __init__(
        self, releases: Releases, workers: Workers, hooks_have_run_for: int | None
    ) -> None:
        """`hooks_have_run_for` is the generation whose before_release a restart's trial has run."""
        self._hooks_have_run_for = hooks_have_run_for
        self._releases = releases
        self._workers = workers

    async def load(self, release: Release, record: RolloutRecord, overlapping: int) -> Plan:
        """`overlapping` is how many of the workers that serve do not stop first."""
        together = await has_room_for_successors(worker.pid for worker in self._workers)
        if not together:
            record.note("memory is short, so each worker leaves before the next one starts")
        if release is self._releases.kept:
            assert release.imported
            imported = release.imported
        else:
            count = self._spares_to_fork(release, overlapping) if together else 1
            imported = await release.load(
                record.set_release, lambda: self._workers.import_ahead(release, count)
            )
            await self._prepare(release, imported, record)
        settings, sizes = imported.settings, self.sizes(imported)
        plan = Plan(record.generation, sizes, stop_first=settings.stop_first, together=together)
        if record.kind == "rollback":
            return plan
        return replace(plan, pause=settings.pause, canary=settings.canary)

    def sizes(self, imported: Imported) -> dict[str, int]:
        return imported.pools

    async def run_hooks(self, release: Release, record: RolloutRecord) -> None:
        if record.generation != self._hooks_have_run_for:
            record.note("running before_release")
            await self._workers.run_before_release(release)

    def _spares_to_fork(self, release: Release, overlapping: int) -> int:
        """A guess, since only an import tells. Any further workers import when their turn comes."""
        settings = self._releases.settings
        if self._releases.current:
            return 1 if settings.canary else max(overlapping, 1)
        return (settings.workers or usable_cpus()) if release.launch.serves_http else 1

    async def _prepare(self, release: Release, imported: Imported, record: RolloutRecord) -> None:
        current = self._releases.current
        if imported.serves_http != release.launch.serves_http:
            raise ReleaseError("to add or remove the web app, stop and start again")
        for note in imported.notes:
            log.info("%s", note)
        for warning in imported.warnings:
            log.warning("%s", warning)
            record.note(warning)
        if release.preloads:
            self._workers.dismiss_spares()  # of a script that has only now asked for preload
        elif not (current and current.imported) or current.imported.pools != imported.pools:
            await self._workers.trim_spares(sum(self.sizes(imported).values()))
        if record.kind == "rollback":
            await self._releases.confirm_return(release)
        elif imported.has_before_release:
            await self.run_hooks(release, record)
        if current is None:
            log.info("master starting %d workers", sum(imported.pools.values()))
