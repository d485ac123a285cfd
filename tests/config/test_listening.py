"""Addresses, and who owns what listens on them."""

import os
import socket
import sys
from contextlib import ExitStack

import pytest

from rollcluster.common.addresses import join_address, split_address
from rollcluster.common.listening import listen_for_app
from rollcluster.errors import ConfigError
from rollcluster.settings import Settings
from tests.support.site import free_port

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change owners")


@pytest.fixture
def listen():
    with ExitStack() as cleanup:
        yield lambda *bind, **settings: [
            listen_for_app(each, Settings(bind=bind, **settings), cleanup) for each in bind
        ]


def test_an_address_reads_back_as_it_was_written():
    for host in "::1", "10.0.0.1", "shop.example":
        assert split_address(join_address(host, 80)) == (host, 80)
    for address in "8000", "::1", "a:65536", "a:http":
        with pytest.raises(ConfigError, match="write HOST:PORT"):
            split_address(address)


def test_an_ipv6_socket_takes_ipv4_unless_another_does(listen):
    (alone,) = listen("tcp://[::ffff:127.0.0.1]:0")
    socket.create_connection(("127.0.0.1", alone.getsockname()[1])).close()
    port = free_port()
    beside, _ = listen(f"[::1]:{port}", f"127.0.0.1:{port}")
    assert beside.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)


def test_a_port_is_shared_only_with_reuse_port(listen):
    address = f"127.0.0.1:{free_port()}"
    assert listen(address, reuse_port=True) != listen(address, reuse_port=True)
    with pytest.raises(ConfigError, match="stop what uses it"):
        listen(address)


@as_root
@pytest.mark.parametrize(
    ("settings", "owner"),
    [
        ({"user": "100123", "group": "100124"}, (100123, 100124)),
        ({"user": "100123", "group": "100124", "socket_group": "33"}, (100123, 33)),
        ({"user": "100123"}, (100123, 100123)),
    ],
)
def test_a_unix_socket_belongs_to_the_clusters_user(listen, site, settings, owner):
    listen(f"unix:{site.path}/app.sock", **settings)
    status = (site.path / "app.sock").stat()
    assert (status.st_uid, status.st_gid) == owner


@as_root
def test_a_user_without_an_account_keeps_nothing_of_roots(site):
    code = (
        "import os; from rollcluster.common.process import drop_privileges as drop; "
        "drop('100123', None); drop('100123', None); "
        "print(os.getuid(), os.getgid(), os.getgroups(), os.environ['HOME'])"
    )
    assert site.execute(sys.executable, "-c", code).stdout == "100123 100123 [100123] /\n"
