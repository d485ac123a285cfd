"""Tells the other parts, systemd and the log which release serves, and which have ended."""

import logging

from rollcluster.cache.server.server import CacheServer
from rollcluster.master.directory import Directory
from rollcluster.master.history import RolloutRecord
from rollcluster.master.processes.release import Release
from rollcluster.master.processes.releases import Releases
from rollcluster.master.processes.workers import Workers
from rollcluster.master.resources import Resources
from rollcluster.master.shutdown import Shutdown
from rollcluster.master.statistics import Statistics
from rollcluster.master.systemd import Notifier

log = logging.getLogger("rollcluster")


class Announcer:
    def __init__(
        self,
        resources: Resources,
        releases: Releases,
        workers: Workers,
        cache: CacheServer,
        directory: Directory,
        statistics: Statistics,
        notifier: Notifier,
        shutdown: Shutdown,
    ) -> None:
        self._resources = resources
        self._releases = releases
        self._workers = workers
        self._cache = cache
        self._directory = directory
        self._statistics = statistics
        self._notifier = notifier
        self._shutdown = shutdown
        self._living: set[int] = set()  # generations

    def follow(self, record: RolloutRecord) -> None:
        """Call this when a rollout begins, and when it ends."""
        current = self._releases.current
        if record.failure:
            self._cache.release_ended(record.generation)
        if current is None:
            if record.is_over and record.kind == "start":
                self._shutdown.request()
        elif not record.is_over:
            if not self._shutdown.is_requested:
                self._notifier.reloading()
        else:
            if not record.failure:
                self.took_over(current)
            self._report_serving(current, record)

    def took_over(self, release: Release) -> None:
        self._living.add(release.generation)
        self._cache.release_took_over(release.generation, release.settings)
        self._directory.refresh()
        self._statistics.note_serving(release.generation, release.identity)
        self._resources.log_writer.release_took_over(release.generation, release.settings)
        self._resources.registration.add_directory(release.identity.directory)

    def tick(self) -> None:
        living = {release.generation for release in self._releases}
        living |= {worker.state.generation for worker in self._workers}
        ended, self._living = self._living - living, living
        for generation in ended:
            self._cache.release_ended(generation)

    def _report_serving(self, current: Release, record: RolloutRecord) -> None:
        if self._shutdown.is_requested:
            return
        failed = f"; {record.kind} failed: {record.failure.reason}" if record.failure else ""
        self._notifier.ready(f"generation {current.generation} is serving{failed}")
        if record.kind in ("start", "restart") and not record.failure:
            urls, admin_url = ", ".join(self._resources.urls), self._resources.admin_url
            if record.kind == "start":
                log.info("generation %d is from %s", current.generation, current.identity)
            log.info("%s", f"serving on {urls}" if urls else "running, with no web app")
            if admin_url:
                log.info("dashboard on %s; `rollcluster token` prints its password", admin_url)
