"""Three machines, each a network namespace with a hub. None has a way to the outside."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.fleet import Fleet
from tests.support.site import COMMAND, UnixConnection

MACHINES = "abc"
_DROP_ALL = "".join(
    f"chain {hook} {{ type filter hook {hook} priority 0; {side} eth0 drop; }};"
    for hook, side in (("input", "iifname"), ("output", "oifname"))
)


def _namespace(name):
    return f"rc{os.getpid()}{name}"


def _inside(machine):
    # Not `ip netns exec`, which would also give the command a /sys of its own.
    return "nsenter", f"--net=/run/netns/{_namespace(machine)}"


def _address(machine):
    return f"10.99.0.{MACHINES.index(machine) + 1}"


@contextmanager
def machines(site):
    def ip(name, words):
        site.execute("ip", "-n", _namespace(name), *words.split()).check_returncode()

    site.env["PATH"] += ":/usr/sbin:/sbin"
    spaces = [_namespace(name) for name in [*MACHINES, "switch"]]
    try:
        if any(site.execute("ip", "netns", "add", space).returncode for space in spaces):
            pytest.skip("making network namespaces takes root")
        ip("switch", "link add bridge0 up type bridge")
        for name in MACHINES:
            ip("switch", f"link add to-{name} type veth peer name eth0 netns {_namespace(name)}")
            ip("switch", f"link set to-{name} master bridge0 up")
            ip(name, f"addr add {_address(name)}/24 dev eth0")
            ip(name, "link set eth0 up")
            ip(name, "link set lo up")
        yield
    finally:
        for space in spaces:
            site.execute("ip", "netns", "delete", space)


class SpreadFleet(Fleet):
    def __init__(self, site):
        super().__init__(site, addresses=[f"{_address(machine)}:4222" for machine in MACHINES])

    def hub_command(self, number):
        return *_inside(MACHINES[number]), COMMAND

    def with_client(self, act):
        def enter_and_act():
            with open(f"/run/netns/{_namespace('a')}") as space:
                assert not ctypes.CDLL(None).setns(space.fileno(), 0)
            return Fleet.with_client(self, act)

        with ThreadPoolExecutor(1) as thread:  # only that thread enters
            return thread.submit(enter_and_act).result()

    def host_on(self, machine, node, code="", toml=""):
        self.site.deploy(1, code, into=node)
        self.site.write(f"{node}/rollcluster.toml", toml)
        flags = "-w1", "-bunix:app.sock", "--name=shop", "--cache-timeout=2"
        words = COMMAND, "run", "probe:asgi", *flags, f"--cluster={_address(machine)}"
        host = self.site.launch(*_inside(machine), *words, cwd=node, env={"ROLLCLUSTER_NODE": node})
        host.connect = lambda: UnixConnection(self.site.path / node / "app.sock")
        return host

    @contextmanager
    def cut_off(self, machine):
        def nft(words):
            self.site.execute(*_inside(machine), "nft", words).check_returncode()

        nft(f"table inet cut {{ {_DROP_ALL} }}")
        yield
        nft("delete table inet cut")
