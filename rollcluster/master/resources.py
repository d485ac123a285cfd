"""Claims all that can be refused, or may need root, before any app runs."""

import functools
import os
import resource
import secrets
import socket
from contextlib import ExitStack

from rollcluster import wire
from rollcluster.common import listening, process
from rollcluster.config.files import Files
from rollcluster.config.load import load
from rollcluster.config.options import check
from rollcluster.errors import ConfigError
from rollcluster.logs.writer import LogWriter, open_log
from rollcluster.master import systemd
from rollcluster.master.claims import Claim, Claims
from rollcluster.master.registration import Registration, write_pid_file
from rollcluster.settings import Settings
from rollcluster.wire.channel import MAX_FDS
from rollcluster.wire.template import Launch

OPEN_FILES = 65536
MAX_LISTENERS = MAX_FDS - 6  # a new worker gets them in one message, with descriptors of ours


def read_settings(launch: Launch) -> Settings:
    return load(check(launch.given, "at launch"), os.environ, Files())[0]


class Resources:
    def __init__(
        self, launch: Launch, settings: Settings, claims: Claims, cleanup: ExitStack
    ) -> None:
        self.launch = launch
        self.settings = settings
        self.claims = claims
        self._cleanup = cleanup
        _raise_open_files_limit()
        self.log_writer = LogWriter(settings, self._open_log)
        cleanup.callback(self.log_writer.finish)
        self._listening = cleanup.enter_context(ExitStack())
        self.bound: tuple[str, ...] = ()  # the listeners' addresses, unless systemd gave them
        self.listeners = self._open_listeners() if launch.serves_http else []
        self.urls = [listening.url(each, bool(settings.certfile)) for each in self.listeners]
        self.admin = self._listen("admin", settings.admin) if settings.admin else None
        self.admin_url = listening.url(self.admin) if self.admin else None
        self.control_socket = None
        if settings.control_socket:
            mode = "660" if settings.control_group else "600"
            address = f"unix:{settings.control_socket}"
            self.control_socket = self._listen("control", address, mode, settings.control_group)
        if settings.pid and not claims.inherit(f"pid {settings.pid}", cleanup):
            claims.add(f"pid {settings.pid}", Claim(path=write_pid_file(settings.pid, cleanup)))

        process.drop_privileges(settings.user, settings.group)
        self.log_index = os.path.abspath(settings.log_index) if settings.log_index else None
        self.log_writer.open_index(settings)
        self.registration = Registration(settings, launch.directory, claims, cleanup)
        self.log_writer.name_cluster(self.registration.name)
        # Processes that speak another version, or belong to another user, must not find us.
        key = f"ipc {wire.VERSION} {os.geteuid()}"
        (self.ipc_listener,) = claims.sockets(key, cleanup, lambda: [new_ipc_listener(cleanup)])
        claims.drop_unclaimed()

    def backlog(self) -> int:
        """How many connections no worker has accepted yet."""
        return sum(listening.waiting_at(each) for each in self.listeners if each.fileno() >= 0)

    def own_listeners(self) -> list[socket.socket]:
        """Not those that we were given, whose backlog can wait for the next start."""
        pairs = zip(self.listeners, self.bound, strict=False)
        return [listener for listener, address in pairs if not address.startswith("fd://")]

    def stop_listening(self) -> None:
        """New clients are refused as soon as the workers have closed their copies too."""
        self._listening.close()

    def _open_listeners(self) -> list[socket.socket]:
        settings, claims, cleanup = self.settings, self.claims, self._listening
        opened = claims.sockets("activated", cleanup, lambda: _activated(cleanup))
        if not opened:
            self.bound = settings.bind
            for address in settings.bind:
                listen = functools.partial(listening.listen_for_app, address, settings, cleanup)
                opened.append(claims.listener("bind", address, cleanup, listen))
        if len(opened) > MAX_LISTENERS:
            raise ConfigError(f"there are {len(opened)} addresses; give up to {MAX_LISTENERS}")
        return opened

    def _listen(
        self, purpose: str, address: str, mode: str = "600", group: str | None = None
    ) -> socket.socket:
        listen = functools.partial(listening.listen, address, self._cleanup, mode, group)
        return self.claims.listener(purpose, address, self._cleanup, listen)

    def _open_log(self, path: str) -> int:
        key = f"log {path}"
        claim = self.claims.held.get(key) or self.claims.inherit(key, self._cleanup)
        if claim is None:
            self.claims.add(key, claim := Claim((open_log(path),)))
        return claim.fds[0]


def _activated(cleanup: ExitStack) -> list[socket.socket]:
    """The sockets that systemd has passed, which take the place of `bind`."""
    return [
        listening.make_ready(cleanup.enter_context(each)) for each in systemd.inherited_sockets()
    ]


def new_ipc_listener(cleanup: ExitStack) -> socket.socket:
    """An abstract socket, which needs no directory and leaves no file."""
    listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(f"\0rollcluster-{secrets.token_hex(12)}")
    listener.listen(socket.SOMAXCONN)
    return listener


def _raise_open_files_limit() -> None:
    """The usual 1024 is soon reached when idle connections stay for 75 s. Workers inherit this."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
