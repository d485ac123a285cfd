"""Tells the other parts, systemd and the log which release serves, and which have ended."""

import logging

from rollcluster.master.history import RolloutRecord
from rollcluster.master.parts import Master
from rollcluster.master.processes.release import Release

log = logging.getLogger("rollcluster")


class Announcer:
    def __init__(self, master: Master) -> None:
        self._master = master
        self._living: set[int] = set()  # generations
        master.supervisor.on_rollout = self._follow
        if adopted := master.releases.current:
            self._took_over(adopted)

    def tick(self) -> None:
        living = {release.generation for release in self._master.releases}
        living |= {worker.state.generation for worker in self._master.workers}
        ended, self._living = self._living - living, living
        for generation in ended:
            self._master.cache.release_ended(generation)

    def _follow(self, record: RolloutRecord) -> None:
        master, current = self._master, self._master.releases.current
        if record.failure:
            master.cache.release_ended(record.generation)
        if current is None:
            if record.is_over and record.kind == "start":
                master.shutdown.request()
            return
        if record.is_over and not record.failure:
            self._took_over(current)
        if not master.shutdown.is_requested:
            self._report(current, record)

    def _took_over(self, release: Release) -> None:
        master, resources = self._master, self._master.resources
        self._living.add(release.generation)
        master.cache.release_took_over(release.generation, release.settings)
        master.directory.refresh()
        master.statistics.note_serving(release.generation, release.identity)
        resources.log_writer.release_took_over(release.generation, release.settings)
        resources.registration.add_directory(release.identity.directory)

    def _report(self, current: Release, record: RolloutRecord) -> None:
        notifier, resources = self._master.notifier, self._master.resources
        if not record.is_over:
            notifier.reloading()
            return
        failed = f"; {record.kind} failed: {record.failure.reason}" if record.failure else ""
        notifier.ready(f"generation {current.generation} is serving{failed}")
        if record.kind in ("start", "restart") and not record.failure:
            if record.kind == "start":
                log.info("generation %d is from %s", current.generation, current.identity)
            urls = ", ".join(resources.urls)
            log.info("%s", f"serving on {urls}" if urls else "running, with no web app")
            if url := resources.admin_url:
                log.info("dashboard on %s; `rollcluster token` prints its password", url)
