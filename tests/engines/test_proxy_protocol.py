"""The PROXY protocol, from a client that speaks it and from HAProxy."""

import json
import socket
import struct
import time
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollcluster.engines.proxy_protocol import ProxyHeader, ProxyRules
from rollcluster.settings import Settings
from tests.engines.test_http2 import APP
from tests.support.site import free_port, until
from tests.support.tls import make_certificate

V1 = b"PROXY TCP4 203.0.113.9 10.0.0.1 1234 443\r\n"
V2 = b"\r\n\r\n\x00\r\nQUIT\n"
IPV6 = b"".join(socket.inet_pton(socket.AF_INET6, each) for each in ("2001:db8::9", "::1"))
HEADERS = {
    V1: ("203.0.113.9", 1234),
    b"PROXY TCP6 2001:db8::9 ::1 1234 443\r\n": ("2001:db8::9", 1234),
    b"PROXY UNKNOWN anything\r\n": None,
    V2 + b"\x21\x21" + struct.pack("!H32sHH5000x", 5036, IPV6, 1234, 443): ("2001:db8::9", 1234),
    V2 + b"\x20\x00\x00\x00": None,
    b"": None,
}


def read(pieces, peer="127.0.0.1", version="auto"):
    """The client, and what is left for HTTP or TLS."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        header = ProxyHeader(ProxyRules(Settings(proxy_protocol=version)), ours, peer)
        is_done = False
        for piece in filter(None, pieces):
            theirs.sendall(piece)
            is_done = is_done or header.read()
        theirs.shutdown(socket.SHUT_WR)
        assert is_done
        return header.client, header.unparsed + ours.recv(10_000)


@given(st.sampled_from(list(HEADERS)), st.lists(st.integers(0, 60), max_size=5))
def test_a_header_is_read_however_it_is_split(header, cuts):
    data, cuts = header + b"PROPFIND / HTTP/1.1\r\n", sorted(cuts)
    pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert read(pieces) == (HEADERS[header], b"PROPFIND / HTTP/1.1\r\n")


def test_a_bad_header_or_a_strangers_is_refused():
    for header in [
        V1.replace(b"TCP4", b"TCP6"),
        V1.replace(b"1234", b"65536"),
        V1.replace(b" 443", b""),
        b"PROXY " + b"x" * 200,
        V2 + b"\x11\x11\x00\x00",
        V2 + b"\x21\x11\x00\x02ab",
    ]:
        with pytest.raises(ConnectionAbortedError):
            read([header])
    with pytest.raises(ConnectionAbortedError):
        read([V1], peer="10.0.0.5")
    assert read([V1], version="v2") == (None, V1)


@pytest.mark.parametrize("app", ["asgi", "wsgi", "wsgi --engine=gevent --http2"])
def test_the_address_stays_with_a_connection_that_moves(site, app):
    site.deploy()
    site.write("shop.py", APP)
    allowed = "--proxy-protocol", "--proxy-allow-from=127.0.0.1"
    cluster = site.run(*f"shop:{app}".split(), *allowed, workers=1)
    with cluster.connect() as announced, cluster.connect() as plain:
        announced.connect()
        announced.sock.sendall(V1[:9])
        time.sleep(0.1)  # so that it comes in two parts
        announced.sock.sendall(V1[9:])
        before = announced.get()
        assert (before["client"], plain.get()["client"]) == ("203.0.113.9", "127.0.0.1")
        assert announced.exchange("/reload")[0] == 403
        cluster.reload()
        until(lambda: announced.get()["pid"] != before["pid"])
        assert announced.get()["client"] == "203.0.113.9"
        plain.sock.sendall(V1 + b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")  # too late
        assert plain.sock.recv(12) == b"HTTP/1.1 400"
    with socket.create_connection(("127.0.0.1", cluster.port), 30, ("127.0.0.2", 0)) as stranger:
        stranger.sendall(V1)
        assert stranger.recv(12) == b"HTTP/1.1 403"
    cluster.wait_for_log("see proxy_allow_from")


@pytest.mark.parametrize(
    "version", ["send-proxy-v2", pytest.param("send-proxy", marks=pytest.mark.thorough)]
)
def test_haproxy_passes_tls_and_http2_through(site, interface, version):
    site.deploy()
    site.write("shop.py", APP)
    make_certificate(site.path)
    flags = "--proxy-protocol", "--http2", "--certfile=cert.pem", "--keyfile=key.pem"
    cluster, port = site.run(f"shop:{interface}", *flags, workers=1), free_port()
    site.write(
        "haproxy.cfg",
        f"""
        global
            maxconn 100
        listen shop
            mode tcp
            bind 127.0.0.1:{port}
            server one 127.0.0.1:{cluster.port} {version} check inter 100
        """,
    )
    site.spawn("/usr/sbin/haproxy", "-db", "-f", "haproxy.cfg")

    def ask(http):
        options = f"--cacert cert.pem --noproxy * --interface 127.0.0.7 {http}"
        with suppress(ValueError):
            facts = json.loads(
                site.execute("curl", *options.split(), f"https://127.0.0.1:{port}").stdout
            )
            return facts["client"], facts["version"], facts["scheme"]

    assert until(lambda: ask("--http1.1")) == ("127.0.0.7", "1", "https")
    assert ask("--http2") == ("127.0.0.7", "2", "https")
    assert "WARNING" not in cluster.log
