"""TLS for every engine: one context from all the options, made anew when its files change."""

import logging
import os
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import Any

from rollcluster.common import process
from rollcluster.common.descriptors import memory_file
from rollcluster.config.files import Files
from rollcluster.errors import ConfigError
from rollcluster.peers.active import peers
from rollcluster.settings import Settings

log = logging.getLogger("rollcluster")

CHECK_EVERY = 1.0
_VERIFY = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}
_VERSIONS = {"TLSv1": 0x301, "TLSv1.1": 0x302, "TLSv1.2": 0x303, "TLSv1.3": 0x304}
_PEM_HEADER, _PEM_FOOTER = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"
_NAME_PARTS = {
    "commonName": "CN",
    "countryName": "C",
    "domainComponent": "DC",
    "localityName": "L",
    "organizationName": "O",
    "organizationalUnitName": "OU",
    "stateOrProvinceName": "ST",
    "streetAddress": "STREET",
    "userId": "UID",
}

_prepared: "Tls | None" = None


def prepare(settings: Settings, files: Files) -> None:
    """In the template, so that a worker has a context that works whatever the disk holds later."""
    global _prepared
    _prepared = Tls(settings, files) if settings.certfile else None


def prepared() -> "Tls | None":
    return _prepared


class Tls:
    def __init__(self, settings: Settings, files: Files) -> None:
        self._settings = settings
        self._paths = [p for p in (settings.certfile, settings.keyfile, settings.ca_certs) if p]
        self._directory = os.getcwd()  # the app may leave it
        self._texts = self._tried = {path: files.pem(path) for path in self._paths}
        self._context = self._build(self._texts)
        self._built_with = ssl.SSLContext
        self._next_check = 0.0

    @property
    def context(self) -> ssl.SSLContext:
        """For a new connection."""
        if self._built_with is not ssl.SSLContext:  # gevent has patched since
            self._context, self._built_with = self._build(self._texts), ssl.SSLContext
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + CHECK_EVERY
            self._renew()
        return self._context

    def describe(self, session: ssl.SSLObject) -> dict[str, Any]:
        """A connection, as ASGI's TLS extension has it."""
        leaf = session.getpeercert(binary_form=True)
        chain = [leaf] if leaf else []
        if leaf and hasattr(session, "get_unverified_chain"):  # from Python 3.13
            chain = session.get_unverified_chain() or chain
        ids = {each["name"]: each["id"] & 0xFFFF for each in session.context.get_ciphers()}
        return {
            "server_cert": _first_certificate(self._texts[self._paths[0]]),
            "client_cert_chain": [ssl.DER_cert_to_PEM_cert(each) for each in chain],
            "client_cert_name": _distinguished_name(session.getpeercert()),
            "client_cert_error": None,  # such a client does not get this far
            "tls_version": _VERSIONS.get(session.version() or ""),
            "cipher_suite": ids.get((session.cipher() or [""])[0]),
        }

    def _renew(self) -> None:
        try:
            files = Files()
            texts = {path: files.pem(os.path.join(self._directory, path)) for path in self._paths}
        except ConfigError:  # in the middle of a renewal, or only root can read it
            return
        if texts != self._tried:
            self._tried = texts
            try:
                self._context, self._texts = self._build(texts), texts
                log.info("serving the renewed certificate")
            except ConfigError as error:
                log.warning("the earlier certificate stays in use: %s", error)

    def _build(self, texts: dict[str, str]) -> ssl.SSLContext:
        try:
            if not peers.gunicorn:
                return self._build_default(texts)
            cfg = peers.gunicorn.cfg
            context: ssl.SSLContext = cfg.ssl_context(cfg, lambda: self._build_default(texts))
            return context
        except Exception as error:
            files = " and ".join(os.path.join(self._directory, path) for path in self._paths)
            raise ConfigError(
                f"cannot load TLS from {files}: {process.summary(error)}; give a PEM certificate, "
                "its key, the key's password if it has one, and ciphers that OpenSSL knows"
            ) from None

    def _build_default(self, texts: dict[str, str]) -> ssl.SSLContext:
        settings = self._settings
        context = ssl.SSLContext(peers.uvicorn.get("ssl_version", ssl.PROTOCOL_TLS_SERVER))
        chain = texts[self._paths[0]]
        key = texts[settings.keyfile] if settings.keyfile else chain
        with _as_file(chain) as certfile, _as_file(key) as keyfile:
            context.load_cert_chain(certfile, keyfile, settings.keyfile_password or "")
        if settings.ca_certs:
            with _as_file(texts[settings.ca_certs]) as cafile:
                context.load_verify_locations(cafile)
        context.verify_mode = _VERIFY[settings.cert_reqs]
        if settings.http2:
            context.set_alpn_protocols(["h2", "http/1.1"])
        if settings.ciphers:
            context.set_ciphers(settings.ciphers)
        return context


@contextmanager
def _as_file(text: str) -> Iterator[str]:
    """OpenSSL reads only paths, and must get the very text that we compare and remember."""
    with (
        open(memory_file("rollcluster-tls"), "wb") if process.IS_LINUX else TemporaryFile() as file
    ):
        file.write(text.encode("latin-1"))
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"


def _first_certificate(text: str) -> str:
    start, end = text.find(_PEM_HEADER), text.find(_PEM_FOOTER)
    return text[start:end] + _PEM_FOOTER + "\n"


def _distinguished_name(certificate: Any) -> str | None:
    """As RFC 4514 writes it."""
    if not certificate:
        return None
    return ",".join(
        "+".join(f"{_NAME_PARTS.get(kind, kind)}={_escaped(value)}" for kind, value in part)
        for part in reversed(certificate["subject"])
    )


def _escaped(value: str) -> str:
    return re.sub(r'["+,;<>\\]|^[ #]| $', r"\\\g<0>", value).replace("\0", "\\00")
