"""`rollcluster run --daemon`: the command returns once the app is served, or has failed."""

import os
import select
import socket
import sys
from typing import NoReturn

from rollcluster.errors import ConfigError


def detach(log_file: str | None, keeps_output: bool) -> None:
    """Returns in the background process, which reports to the command as it would to systemd."""
    if "NOTIFY_SOCKET" in os.environ:
        raise ConfigError("systemd's Type=notify expects the foreground; remove --daemon")
    reports = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    reports.bind("")  # the kernel picks an abstract address
    if pid := os.fork():
        _wait_until_ready(pid, reports, log_file)
    with reports:
        os.environ["NOTIFY_SOCKET"] = "@" + os.fsdecode(reports.getsockname()[1:])
    os.setsid()
    with open(os.devnull, "r+b") as nothing:
        for fd in [0] if keeps_output else [0, 1, 2]:
            os.dup2(nothing.fileno(), fd)


def _wait_until_ready(pid: int, reports: socket.socket, log_file: str | None) -> NoReturn:
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if select.select([reports], [], [], 0.1)[0] and b"READY=1" in reports.recv(4096):
            sys.exit(0)
    remedy = f"see {log_file}, or run" if log_file else "run"
    print(f"rollcluster: the start failed; {remedy} without --daemon to see why", file=sys.stderr)
    sys.exit(max(os.waitstatus_to_exitcode(ended[1]), 1))
