"""The new master on trial: it proves that it can start, and leaves the running one undisturbed.

If it can adopt the workers, it leaves the app alone: that gets an ordinary reload afterwards, which
can be refused. If not, there will be no worker to go back to, so it tries the app as well.
"""

import asyncio
import logging
import os
import signal
from contextlib import ExitStack
from importlib import import_module

import msgspec
import uvloop

from rollcluster.cache.server import file
from rollcluster.cache.server.server import LAYOUT
from rollcluster.common import discovery, listening, process
from rollcluster.errors import RollclusterError
from rollcluster.master.claims import Claims
from rollcluster.master.history import RolloutRecord
from rollcluster.master.parts import Master
from rollcluster.master.processes.loading import Loader
from rollcluster.master.processes.release import Release
from rollcluster.master.resources import Resources, new_ipc_listener, read_settings
from rollcluster.master.restart import changes
from rollcluster.master.restart.state import RestartState, Verdict, read_state
from rollcluster.master.rollout.slots import Slot
from rollcluster.wire.messages import WEB, Failure
from rollcluster.wire.template import Imported


def run_trial(text: bytes) -> bytes:
    return msgspec.json.encode(_judge(text))


def _judge(text: bytes) -> Verdict:
    try:
        import_module("rollcluster.master.main")
        state = read_state(text)
        settings = read_settings(state.launch)
        changes.refuse_what_needs_root(state, settings)
        changes.refuse_moving_a_port(state, settings)
        with ExitStack() as cleanup:
            resources = Resources(state.launch, settings, Claims(state.claims), cleanup)
            process.set_title(resources.registration.name, "trial")
            logging.getLogger("rollcluster").setLevel(logging.ERROR)
            return uvloop.run(_try(resources, state, cleanup))
    except RollclusterError as error:
        return Verdict(failure=str(error))


class TrialLoader(Loader):
    """It plans one worker for each pool, but none that would begin work by itself."""

    def __init__(self, master: Master) -> None:
        super().__init__(master.releases, master.workers, None)
        self.hooks_have_run = False
        self._ipc = master.ipc

    def sizes(self, imported: Imported) -> dict[str, int]:
        sizes = {pool: min(size, 1) for pool, size in imported.pools.items()}
        for pool in sizes:
            if Slot(pool, 0).exclusive or (pool == WEB and not imported.serves_http):
                sizes[pool] = 0
        return sizes

    async def run_hooks(self, release: Release, record: RolloutRecord) -> None:
        """If they used the cache, they must run again, since a trial's cache is thrown away."""
        connections = self._ipc.connections
        await super().run_hooks(release, record)
        self.hooks_have_run = self._ipc.connections == connections


async def _try(resources: Resources, state: RestartState, cleanup: ExitStack) -> Verdict:
    settings = resources.settings
    adopts_workers = changes.can_adopt_workers(state, settings)
    if settings.cache_file:
        file.check(settings.cache_file, "cache_file" not in changes.changed(state, settings))
    # The running master still has the use of these three.
    resources.settings = msgspec.structs.replace(settings, cache_file=None)
    resources.ipc_listener = new_ipc_listener(cleanup)
    if resources.listeners and not adopts_workers:
        address = f"unix:{discovery.make_home()}/{os.getpid()}.trial"
        resources.listeners = [listening.listen(address, cleanup)]
        resources.listeners[0].setblocking(False)
    master = Master(resources, RestartState(launch=state.launch, generation=state.generation))
    master.supervisor.loader = loader = TrialLoader(master)
    try:
        master.cache.commit()
        master.directory.refresh()
        if not adopts_workers and (failure := await _try_the_app(master)):
            return Verdict(failure=failure.reason, traceback=failure.traceback)
    finally:
        master.supervisor.children.kill_all()
        master.cache.close()
    return Verdict(
        adopts_workers=adopts_workers, cache_layout=LAYOUT, hooks_have_run=loader.hooks_have_run
    )


async def _try_the_app(master: Master) -> Failure | None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, master.supervisor.hurry)
    record = master.supervisor.start()
    await record.wait()
    await master.supervisor.stop()
    return record.failure
