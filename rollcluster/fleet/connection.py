"""Keeps one connection to NATS alive, and runs a session on it for as long as it lasts.

We reconnect ourselves, with a new client each time. nats-py's own way would send, on its return,
the writes that we had already reported as failed.
"""

import asyncio
import logging
import random
import re
import ssl
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import nats.errors
from nats.aio.client import Client, RawCredentials

from rollcluster.common.addresses import join_address
from rollcluster.errors import ConfigError
from rollcluster.fleet.hub import DEFAULT_PORT, require_current
from rollcluster.fleet.keys import FleetKeys
from rollcluster.settings import Settings

log = logging.getLogger("rollcluster")

NETWORK_ERRORS = (OSError, nats.errors.Error)  # timeouts are OSErrors
_CONNECT_TIMEOUT = 1
_RETRY_AFTER = 0.25
_IP_ADDRESS = re.compile(r"[\d.]+|.*:.*")

Session = Callable[[Client], Coroutine[Any, Any, None]]


class _AccountClient(Client):
    """Takes an account's own `max_payload` from the second greeting, which nats-py 2.17 ignores."""

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)


class NatsConnection:
    def __init__(self, settings: Settings, keys: FleetKeys) -> None:
        self.client = Client()  # its calls raise while it is not connected
        self.is_up = False
        self.problem = "it is still connecting"
        self.too_old: ConfigError | None = None
        self.tried = asyncio.Event()  # set once every known server has had its chance
        try:
            urls = [urlsplit(url if "://" in url else f"nats://{url}") for url in settings.cluster]
            self._given = [(url.hostname or "", url.port or DEFAULT_PORT) for url in urls]
            if any(url.scheme not in ("nats", "tls") or not url.hostname for url in urls):
                raise ValueError
        except ValueError:
            raise ConfigError(
                "cluster takes addresses like nats://HOST or tls://HOST:4222"
            ) from None
        self._servers = set(self._given)
        self._tls_name = urls[0].hostname
        self._options = _login(urls[0].username, urls[0].password, settings, keys)
        self._has_hubs_token = self._options.get("token") == keys.hub_token
        self._has_connected = False
        has_tls_files = settings.cluster_ca or settings.cluster_certfile
        if has_tls_files or any(url.scheme == "tls" for url in urls):
            self._options["tls"] = _tls_context(settings)

    async def run(self, session: Session) -> None:
        while True:
            for host, port in random.sample(sorted(self._servers), len(self._servers)):
                await self._try_each_way(host, port, session)
            if not self.tried.is_set() and not self.too_old:
                remedy = "check the secret and the address"  # a refusal may look like a mere reset
                if self.problem.endswith("no answer") and "tls" not in self._options:
                    remedy += ", which must begin with tls:// if NATS has handshake_first"
                log.warning("cannot reach NATS (%s), so serving alone; %s", self.problem, remedy)
            self.tried.set()
            await asyncio.sleep(_RETRY_AFTER)

    async def _try_each_way(self, host: str, port: int, session: Session) -> None:
        """A server does not say which way it wants. The first that works is kept."""
        ways = [self._options]
        for options in ways:
            await self._use(host, port, options, session)
            if self._has_connected:
                return
            is_refused = "authorization violation" in self.problem.lower()
            if is_refused and self._has_hubs_token and "token" in options:  # for no_auth_user
                ways.append({name: value for name, value in options.items() if name != "token"})
            elif self.problem.endswith("no answer") and len(ways) == 1 and "tls" in options:
                ways.append(options | {"tls_handshake_first": True})

    async def _use(self, host: str, port: int, options: dict[str, Any], session: Session) -> None:
        async def note(error: Exception) -> None:
            self.problem = f"{address}: {str(error) or 'no answer'}"

        async def lose() -> None:
            if working:
                working.cancel()

        address, client, working = join_address(host, port), _AccountClient(), None
        # Servers name each other by address, while their certificates have names.
        is_learnt = (host, port) not in self._given and _IP_ADDRESS.fullmatch(host)
        try:
            async with asyncio.timeout(3 * _CONNECT_TIMEOUT):
                await client.connect(
                    f"nats://{address}",
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    connect_timeout=_CONNECT_TIMEOUT,
                    ping_interval=1,
                    max_outstanding_pings=2,
                    tls_hostname=self._tls_name if is_learnt else host,
                    error_cb=note,
                    disconnected_cb=lose,
                    skip_subject_validation=True,
                    **options,
                )
                await client.flush()  # for the second greeting
            self._options, self._has_connected = options, True
            version = client.connected_server_version
            require_current(f"{version.major}.{version.minor}.{version.patch}", address)
            self.client, self.is_up, self.problem = client, True, "the connection closed"
            log.info("connected to NATS at %s", address)
            self.tried.set()
            working = asyncio.create_task(session(client))
            # nats-py tells of a loss only once it has sent what is left, which may be never.
            while client.is_connected and not working.done():
                await asyncio.wait([working], timeout=0.5)
            if client.is_connected:
                working.result()
        except nats.errors.NoServersError:
            pass  # `note` has the cause
        except ConfigError as error:
            self.too_old, self.problem = error, str(error)
        except NETWORK_ERRORS as error:
            await note(error)
        except Exception:
            log.exception("the session with NATS failed")
        finally:
            was_up, self.is_up = self.is_up, False
            learnt = client.discovered_servers
            self._servers |= {(url.hostname or "", url.port or DEFAULT_PORT) for url in learnt}
            await lose()
            with suppress(Exception):
                await asyncio.wait_for(client.close(), _CONNECT_TIMEOUT)
        if was_up:
            log.warning("lost NATS (%s); serving alone until it is back", self.problem)


def _login(
    user: str | None, password: str | None, settings: Settings, keys: FleetKeys
) -> dict[str, Any]:
    if settings.cluster_credentials:
        try:
            with open(settings.cluster_credentials, encoding="utf-8-sig") as file:
                return {"user_credentials": RawCredentials(file.read())}
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read cluster_credentials: {error}") from None
    if user and password is not None:
        return {"user": unquote(user), "password": unquote(password)}
    return {"token": unquote(user) if user else keys.hub_token}


def _tls_context(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.cluster_ca)
        if settings.cluster_certfile:
            context.load_cert_chain(settings.cluster_certfile, password="")
    except OSError as error:
        raise ConfigError(
            f"cannot load cluster_ca or cluster_certfile: {error.strerror}; give readable PEM files"
        ) from None
    return context
