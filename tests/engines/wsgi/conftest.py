"""Runs the engine in the test's own process, where its limits can be made small."""

import os
import socket
import threading
from contextlib import ExitStack

import pytest

from rollcluster.common.activity import ActivityWriter
from rollcluster.common.descriptors import open_shared_queue
from rollcluster.config.files import Files
from rollcluster.engines.base import EngineSetup
from rollcluster.engines.tls import prepare as prepare_tls
from rollcluster.engines.wsgi import scheduler, transfers
from rollcluster.engines.wsgi.engine import WsgiEngine
from rollcluster.settings import Settings
from rollcluster.wire.channel import close_all
from tests.engines.wsgi.raw import Answers, request
from tests.support.site import until


class Served:
    def __init__(self, app, settings, cleanup, path=None, tls=None, queue=()):
        self.address = str(path) if path else ("127.0.0.1", 0)
        self.family = socket.AF_UNIX if path else socket.AF_INET
        listener = socket.create_server(self.address, family=self.family, backlog=1024)
        listener.setblocking(False)
        self.address = listener.getsockname()
        self.released = []
        prepare_tls(settings, Files())
        setup = EngineSetup(
            app,
            settings,
            [listener.detach()],
            ActivityWriter(),
            self.released.append,
            queue=[os.dup(fd) for fd in queue],
        )
        self.engine = WsgiEngine(setup)
        self._cleanup, self._tls = cleanup, tls
        self._ended = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        threading.Thread(target=self.engine.serve, daemon=True).start()
        self.engine.accept()
        self._ticker.start()
        cleanup.callback(self._end)

    def send(self, data=b""):
        """Send on a new connection, whose small buffer makes the server's fill soon."""
        sock = socket.socket(self.family)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * 1024)
        sock.settimeout(30)
        sock.connect(self.address)
        if self._tls:
            sock = self._tls.wrap_socket(sock, server_hostname="localhost")
        self._cleanup.enter_context(sock).sendall(data)
        return Answers(sock)

    def ask(self, target="/"):
        answers = self.send(request(target))
        with answers.sock:
            return answers.next()

    def wait_for(self, connections):
        until(lambda: self.engine.tick().connections == connections)

    def _tick(self):
        while not self._ended.wait(0.02):
            self.engine.tick()

    def _end(self):
        try:
            self.wait_for(connections=0)  # every test shows that none is leaked
        finally:
            self._ended.set()
            self._ticker.join()
            self.engine.withdraw()
            self.engine.stop()
            self.engine.sweep_listeners()


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(transfers, "_SWEEP_EVERY", 0.05)
    monkeypatch.setattr(scheduler, "STARVED_AFTER", 0.2)
    with ExitStack() as cleanup:
        yield lambda app, path=None, tls=None, queue=(), **settings: Served(
            app, Settings(**settings), cleanup, path, tls, queue
        )


@pytest.fixture
def shared_queue():
    fds = open_shared_queue()
    yield fds
    close_all(fds)


@pytest.fixture
def limits(monkeypatch):
    """Sets constants of the transfers' module."""

    def set_limits(**values):
        for name, value in values.items():
            monkeypatch.setattr(transfers, name, value)

    return set_limits


@pytest.fixture
def logged(caplog):
    """Waits for a text in the log."""
    return lambda text: until(lambda: text in caplog.text)
