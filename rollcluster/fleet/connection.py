"""Keeps one connection to NATS alive, and runs a session on it for as long as it lasts.

We reconnect ourselves, with a new client each time. nats-py's own way would send, on its return,
the writes that we had already reported as failed.
"""

import asyncio
import ipaddress
import logging
import random
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import nats.errors
from nats.aio.client import Client, RawCredentials

from rollcluster.errors import ConfigError
from rollcluster.fleet.keys import Keys
from rollcluster.settings import Settings

log = logging.getLogger("rollcluster")

CONNECT_TIMEOUT = 1
_RETRY_AFTER = 0.25
NETWORK_ERRORS = (OSError, nats.errors.Error)  # timeouts are OSErrors


class Connection:
    def __init__(self, settings: Settings, keys: Keys) -> None:
        self.client: Client | None = None
        self.problem = "it is still connecting"
        self.tried = asyncio.Event()  # set once every known server has had its chance
        urls = [urlsplit(url if "://" in url else f"nats://{url}") for url in settings.cluster]
        try:
            self.servers = {(url.hostname or "", url.port or 4222) for url in urls}
            if any(url.scheme not in ("nats", "tls") or not url.hostname for url in urls):
                raise ValueError
        except ValueError:
            raise ConfigError(
                "cluster takes addresses like nats://HOST:4222 or tls://HOST"
            ) from None
        self._first_host = urls[0].hostname
        self._given = set(self.servers)
        self._options = _login(urls[0].username, urls[0].password, settings, keys)
        has_tls_files = settings.cluster_ca or settings.cluster_certfile
        if has_tls_files or any(url.scheme == "tls" for url in urls):
            self._options["tls"] = _tls_context(settings)

    async def run(self, session: Callable[[Client], Awaitable[None]]) -> None:
        while True:
            for server in random.sample(sorted(self.servers), len(self.servers)):
                await self._use(server, session)
            if not self.tried.is_set():
                remedy = "check the secret and the address"  # a refusal may look like a mere reset
                log.warning("cannot reach NATS (%s), so serving alone; %s", self.problem, remedy)
                self.tried.set()
            await asyncio.sleep(_RETRY_AFTER)

    async def _use(
        self, server: tuple[str, int], session: Callable[[Client], Awaitable[None]]
    ) -> None:
        async def note(error: Exception) -> None:
            self.problem = f"{address}: {str(error) or 'no answer'}"

        async def learn() -> None:
            self.servers |= {
                (url.hostname or "", url.port or 4222) for url in client.discovered_servers
            }

        async def lose() -> None:
            lost.set()

        (host, port), client, lost = server, Client(), asyncio.Event()
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        # Servers name each other by address, while their certificates have names.
        named = self._first_host if server not in self._given and _is_address(host) else host
        tasks: list[asyncio.Future[Any]] = []
        try:
            async with asyncio.timeout(3 * CONNECT_TIMEOUT):
                await client.connect(
                    f"nats://{address}",
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    connect_timeout=CONNECT_TIMEOUT,
                    ping_interval=1,
                    max_outstanding_pings=2,
                    tls_hostname=named,
                    error_cb=note,
                    closed_cb=lose,
                    disconnected_cb=lose,
                    discovered_server_cb=learn,
                    **self._options,
                )
            await learn()
            self.client, self.problem = client, "the connection closed"
            log.info("connected to NATS at %s", address)
            self.tried.set()
            tasks = [asyncio.ensure_future(session(client)), asyncio.ensure_future(lost.wait())]
            for ended in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
        except nats.errors.NoServersError:
            pass  # `note` has the cause
        except NETWORK_ERRORS as error:
            await note(error)
        except Exception:
            log.exception("the session with NATS failed")
        finally:
            was_connected, self.client = self.client, None
            for task in tasks:
                task.cancel()
            with suppress(Exception):
                await asyncio.wait_for(client.close(), CONNECT_TIMEOUT)
        if was_connected:
            log.warning("lost NATS (%s); serving alone until it is back", self.problem)


def _login(
    user: str | None, password: str | None, settings: Settings, keys: Keys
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


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
