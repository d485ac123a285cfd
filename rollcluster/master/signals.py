"""What each signal asks of the master."""

import asyncio
import logging
import signal
from collections.abc import Callable

from rollcluster.common import process
from rollcluster.errors import RollclusterError
from rollcluster.master.processes.supervisor import Supervisor
from rollcluster.wire.messages import WEB

log = logging.getLogger("rollcluster")


def hold_signals() -> None:
    """In this thread. They wait, even across an exec, until `handle_signals`."""
    signal.pthread_sigmask(signal.SIG_BLOCK, process.MASTERS_SIGNALS)


def handle_signals(supervisor: Supervisor) -> None:
    shutdown = supervisor.shutdown
    was_upgraded = False

    def stop_quickly() -> None:
        shutdown.request(at_once=True)
        supervisor.hurry()

    def interrupt() -> None:
        if shutdown.is_requested and not shutdown.delay_left:
            stop_quickly()
        else:
            supervisor.signal_processes(process.QUIT_HOOK_SIGNAL)  # for gunicorn's `worker_int`
            shutdown.request(at_once=True)

    def scale_by(change: int) -> None:
        supervisor.scale(WEB, supervisor.size(WEB) + change)

    def reopen_logs() -> None:
        supervisor.resources.log_writer.reopen()
        supervisor.signal_processes(signal.SIGUSR1)

    def upgrade() -> None:
        nonlocal was_upgraded
        was_upgraded = True
        supervisor.reload()

    def warn_of_upgrade() -> None:
        if was_upgraded:  # or else a terminal has changed its size
            log.warning(
                "SIGUSR2 has reloaded the app in place, and there is no second master: SIGTERM to "
                "this one would stop the site; deploy with `rollcluster reload` or SIGHUP alone"
            )

    handlers: dict[signal.Signals, Callable[[], object]] = {
        signal.SIGTERM: shutdown.request,
        signal.SIGINT: interrupt,
        signal.SIGQUIT: stop_quickly,
        signal.SIGHUP: supervisor.reload,
        signal.SIGUSR2: upgrade,
        signal.SIGUSR1: reopen_logs,
        signal.SIGWINCH: warn_of_upgrade,
        signal.SIGTTIN: lambda: scale_by(+1),
        signal.SIGTTOU: lambda: scale_by(-1),
    }
    for number, handler in handlers.items():
        asyncio.get_running_loop().add_signal_handler(number, _obey, number, handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _obey(number: signal.Signals, handler: Callable[[], object]) -> None:
    try:
        handler()
    except RollclusterError as error:
        log.warning("%s ignored: %s", number.name, error)
