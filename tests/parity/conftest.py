"""Runs one app under a peer and under rollcluster, and requires the same observations of both.

def test_something(parity):
    parity.write("app.py", "...")
    seen = parity.compare("gunicorn app:app -w 2", lambda server: server.request("/"))
    assert seen == (200, "ok")  # or the two might agree on a failure
"""

import shlex
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.site import COMMAND, ROOT, Listening, Site, free_port, until


class Server(Listening):
    """A peer or rollcluster, known only by what a user could see of either."""

    def wait_until_listening(self):
        def has_begun_or_ended():
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return True
            return self.process.poll() is not None

        until(has_begun_or_ended, 60)


class Parity:
    def __init__(self, theirs, ours):
        self.sites = theirs, ours
        self.write("notes.py", (ROOT / "tests/apps/notes.py").read_text())

    def write(self, name, text):
        for site in self.sites:
            site.write(name, text)

    def compare(self, line, observe, **options):
        """Return what `observe(server)` gives, which must be the same on both."""
        theirs, ours = self.observe(line, observe, **options)
        assert ours == theirs
        return ours

    def observe(self, line, observe, command=None, env=None, wait=True):
        """`line` is the peer's. Unless it has `{port}`, an address is added to it.

        We get the same line with `rollcluster` in front, or with `command` in place of the peer.
        """
        peer = line.split()[0]
        if "{port}" not in line:
            line += " --port {port}" if peer == "uvicorn" else " -b 127.0.0.1:{port}"
        heads = [Path(sys.executable).with_name(peer)], [COMMAND, command or peer]

        def run(site, head):
            port = free_port()
            words = shlex.split(line.replace("{port}", str(port)))[1:]
            # gunicorn keeps a control socket in the home directory.
            variables = {
                "HOME": str(site.base),
                "XDG_RUNTIME_DIR": str(site.base),
                "port": str(port),
            }
            server = site.spawn(*head, *words, kind=Server, env=variables | (env or {}))
            server.port = port
            if wait:
                server.wait_until_listening()
            return observe(server)

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(run, self.sites, heads))


@pytest.fixture
def parity():
    with Site() as theirs, Site() as ours:
        yield Parity(theirs, ours)
        for program in *theirs.started, *ours.started:
            print(program.process.args, program.log[-4000:], sep="\n")  # shown after a failure
