"""Chains, ciphers, passwords and client certificates are as on the peers. Renewal is our own."""

import os
import shutil
import signal
import ssl
import subprocess
from contextlib import suppress

import pytest

from tests.parity.test_options import MIRROR
from tests.support.site import COMMAND, TlsConnection, until

CIPHER = "ECDHE-ECDSA-AES128-GCM-SHA256"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    directory = tmp_path_factory.mktemp("authority")

    def issue(name, by=None, subject="", key=("-nodes",)):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 1"
        command += f" -keyout {name}.key -out {name}.pem -addext subjectAltName=IP:127.0.0.1"
        command += " -addext keyUsage=keyCertSign,digitalSignature"
        command += f" -CA {by}.pem -CAkey {by}.key" if by else ""
        words = [*command.split(), "-subj", f"{subject}/CN={name}", *key]
        subprocess.run(words, cwd=directory, check=True, capture_output=True)

    issue("root")
    issue("stranger")
    issue("middle", "root")
    issue("leaf", "middle")
    issue("renewed", "middle")
    issue("locked", "middle", key=("-passout", "pass:open sesame"))
    issue("ann", "root", "/O=Shop, Inc")
    texts = [(directory / f"{name}.pem").read_text() for name in ("middle", "root")]
    (directory / "ca.pem").write_text("# Autorité\n" + "".join(texts))
    return directory


def prepare(site, authority):
    shutil.copytree(authority, site.path, dirs_exist_ok=True)
    site.write("app.py", MIRROR)


def visit(server, expression="1", client=None, newest=ssl.TLSVersion.MAXIMUM_SUPPORTED):
    """As a client that trusts only the root. None if it is turned away."""
    path = server.site.path
    context = ssl.create_default_context(cafile=path / "root.pem")
    context.maximum_version = newest
    if client:
        context.load_cert_chain(path / f"{client}.pem", path / f"{client}.key")
    connection = TlsConnection("127.0.0.1", server.port, context=context, timeout=30)
    with connection, suppress(OSError):
        connection.connect()
        name, cipher = connection.sock.getpeercert()["subject"][0][0][1], connection.sock.cipher()
        return name, cipher[0], connection.eval(expression)


def test_gunicorn_with_required_certificates_and_its_hook(parity, authority):
    for site in parity.sites:
        prepare(site, authority)
    parity.write(
        "gunicorn.conf.py",
        """
        import ssl
        ssl_version = "TLSv1_2"  # which gunicorn ignores

        def ssl_context(conf, default_ssl_context_factory):
            context = default_ssl_context_factory()
            context.maximum_version = ssl.TLSVersion.TLSv1_2
            return context
        """,
    )

    def observe(server):
        subject = "r['gunicorn.socket'].getpeercert()['subject'][1][0][1], r['wsgi.url_scheme']"
        return [visit(server, subject, client) for client in ("ann", None, "stranger")]

    flags = f"--certfile leaf.pem --keyfile leaf.key --ca-certs ca.pem --ciphers {CIPHER}"
    seen = parity.compare(f"gunicorn app:app {flags} --cert-reqs 2", observe)
    assert seen == [("leaf", CIPHER, ["ann", "https"]), None, None]


def test_uvicorn_with_optional_certificates_and_a_password(parity, authority):
    for site in parity.sites:
        prepare(site, authority)
    extension = {}

    def observe(server):
        extension[server.site] = visit(server, "r.get('extensions', {}).get('tls')", "ann")[2]
        return [visit(server, "r['scheme']", client) for client in ("ann", None, "stranger")]

    seen = parity.compare(
        "uvicorn app:asgi --ssl-certfile locked.pem --ssl-keyfile locked.key --ssl-ca-certs ca.pem "
        f"--ssl-keyfile-password 'open sesame' --ssl-cert-reqs 1 --ssl-ciphers {CIPHER} "
        f"--ssl-version {int(ssl.PROTOCOL_TLSv1_2)}",
        observe,
    )
    assert seen == [("locked", CIPHER, "https")] * 2 + [None]
    ours = extension[parity.sites[1]]
    assert ours.pop("client_cert_chain")[0] == (authority / "ann.pem").read_text()
    assert ours == {
        "server_cert": (authority / "locked.pem").read_text(),
        "client_cert_name": "CN=ann,O=Shop\\, Inc",
        "client_cert_error": None,
        "tls_version": 0x0303,
        "cipher_suite": 0xC02B,
    }


@pytest.mark.parametrize("app", ["app:app", "app:asgi"])
def test_a_renewal_is_served_and_a_broken_one_stops_nothing(site, authority, app):
    prepare(site, authority)
    flags = "--certfile=leaf.pem", "--keyfile=leaf.key", "--ca-certs=ca.pem"
    cluster = site.run(app, *flags, workers=1)
    name, _, pid = visit(cluster, "os.getpid()")

    shutil.copy(site.path / "renewed.pem", site.path / "leaf.pem")  # its key is yet to come
    until(lambda: visit(cluster)[0] == name and "earlier certificate stays" in cluster.log)
    os.kill(pid, signal.SIGKILL)
    until(lambda: cluster.pids() not in ([], [pid]))
    name, _, pid = visit(cluster, "os.getpid()")
    assert name == "leaf"
    assert "cannot load TLS" in cluster.try_reload()["reason"]

    shutil.copy(site.path / "renewed.key", site.path / "leaf.key")
    until(lambda: visit(cluster, "os.getpid()")[::2] == ("renewed", pid))


def test_a_wrong_password_is_refused_with_its_cause(site, authority):
    prepare(site, authority)
    line = "run app:app --certfile locked.pem --keyfile locked.key --check-config"
    result = site.execute(COMMAND, *line.split(), "--keyfile-password", "hunter2")
    assert (result.returncode, "the key's password" in result.stderr) == (2, True)
    assert "hunter2" not in result.stderr
