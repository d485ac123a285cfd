"""The control API's routes."""

import asyncio
import base64
import binascii
import logging
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

import msgspec

from rollcluster.control import dashboard
from rollcluster.control.http import CLIENT_FAULTS, Request, Response
from rollcluster.control.service import status_of
from rollcluster.control.status import read_status
from rollcluster.errors import ConfigError, NotRunning, RollclusterError
from rollcluster.master.history import History, RolloutRecord
from rollcluster.master.parts import Master
from rollcluster.settings import Deadline
from rollcluster.tasks.faults import timed_out
from rollcluster.tasks.server.dispatch import Job
from rollcluster.wire.messages import is_on
from rollcluster.wire.tasks import Fault, Part, Submit

if TYPE_CHECKING:
    from rollcluster.fleet.member import FleetMember as Fleet

log = logging.getLogger("rollcluster")

_PROBES = ("/live", "/ready")
_READ_ONLY = (
    *dashboard.FILES,
    *("/status", "/traffic", "/metrics", "/hashring/nodes", "/hashring/nodes/get"),
)
_FAULT_STATUS = {
    "UnknownTask": 404,
    "PayloadTooLarge": 413,
    "QueueFull": 429,
    "TaskFailed": 500,
    "WorkerLost": 502,
    "ServiceStopped": 503,
    "TaskTimeout": 504,
}


class ScaleBody(msgspec.Struct):
    workers: int


class CallQuery(msgspec.Struct):
    timeout: Deadline = 30
    key: str | None = None


class RolloutQuery(msgspec.Struct):
    after: int | None = None  # wait until there are more steps than this
    timeout: Deadline | None = None


class ControlApi:
    """`trusting` is for sockets that only the right users can reach, and `guarded` for TCP."""

    def __init__(self, master: Master) -> None:
        self._master = master
        self._service = master.service
        self._beginning = asyncio.Lock()
        self._closing: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # The methods, the path, and a handler that takes the path's groups.
        self._routes: list[tuple[str, str, Callable[..., Awaitable[Response]]]] = [
            ("GET", "/live", self._live),
            ("GET", "/ready", self._ready),
            ("GET", "/metrics", self._metrics),
            ("GET", "/status", self._status),
            ("GET", "/traffic", self._traffic),
            ("GET", "/stacks", self._stacks),
            ("GET", "/token", self._token),
            ("GET", "/record", self._record),
            ("GET", "/hashring/.*", self._ring),
            ("GET", "/rollouts/([0-9]{1,18})", self._rollout),
            ("GET POST", "/(reload)", self._roll),
            ("GET POST", "/reload-reset", self._reset),
            ("POST", "/(rollback|restart)", self._roll),
            ("POST", "/scale", self._scale),
            ("POST", "/services/([^/]+)/(start|stop)", self._switch_service),
            ("POST", "/tasks/([^/]+)", self._call_task),
            ("POST", "/stop", self._stop),
        ]

    async def guarded(self, request: Request) -> Response:
        """Browsers log in by Basic authentication, with the token as the password."""
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        is_browser, is_our_page = scheme.lower() == "basic", "x-rollcluster" in request.headers
        if request.path in _PROBES:
            return await self.trusting(request)
        if not self._service.is_token(_password(offered) if is_browser else offered.strip()):
            refusal = _error("this needs the token; `rollcluster token` prints it", 401)
            if is_our_page:  # or the browser would prompt at every poll
                return refusal
            return refusal._replace(headers={"www-authenticate": 'Basic realm="rollcluster"'})
        if is_browser and not (request.path in _READ_ONLY or is_our_page):
            # A browser adds the password to any site's requests. It sends another site's own
            # headers only after a preflight, which we never pass.
            return _error("send the token as 'Authorization: Bearer TOKEN'", 403)
        return await self.trusting(request)

    async def trusting(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except (RollclusterError, msgspec.DecodeError) as error:
            usual = 503 if isinstance(error, NotRunning) else 400
            return _error(str(error), _FAULT_STATUS.get(type(error).__name__, usual))
        except CLIENT_FAULTS:
            raise
        except Exception as error:
            log.exception("the control API failed")
            return _error(f"the master failed with {type(error).__name__}; see its log", 500)

    async def _route(self, request: Request) -> Response:
        if file := dashboard.FILES.get(request.path):
            return file
        for methods, pattern, handle in self._routes:
            if match := re.fullmatch(pattern, request.path):
                if request.method.replace("HEAD", "GET") in methods.split():
                    return await handle(request, *match.groups())
                allowed = {"allow": ", ".join(methods.split())}
                return Response(b"Method Not Allowed", 405, headers=allowed)
        return Response(b"Not Found", 404)

    def end_waits(self) -> None:
        """Those who wait for a rollout get its present state, and can ask the next master."""
        self._closing.set_result(None)

    # Looking

    async def _live(self, _: Request) -> Response:
        return _probe(True)

    async def _ready(self, _: Request) -> Response:
        return _probe(self._master.health.is_ready)

    async def _metrics(self, _: Request) -> Response:
        from rollcluster.control import metrics  # 2 MB, which most masters never need

        text = metrics.render(await read_status(self._master))
        return Response(text, media_type=metrics.CONTENT_TYPE)

    async def _status(self, request: Request) -> Response:
        with_memory = _is_set(request, "memory", default="1")
        return Response.json(await read_status(self._master, with_memory=with_memory))

    async def _traffic(self, _: Request) -> Response:
        return Response.json(list(self._master.statistics.traffic))

    async def _stacks(self, request: Request) -> Response:
        return Response.json(await self._service.stacks(request.query.get("worker")))

    async def _token(self, _: Request) -> Response:
        return Response.json({"token": self._service.token()})

    async def _record(self, _: Request) -> Response:
        return Response.json(self._master.resources.registration.describe())

    async def _ring(self, request: Request) -> Response:
        status, body = self._master.directory.ring.answer(request.path, request.query_string)
        return Response(body, status.value, "application/json")

    # Rollouts

    async def _roll(
        self, request: Request, kind: Literal["reload", "rollback", "restart"]
    ) -> Response:
        if kind == "restart" and (_is_set(request, "all") or _is_set(request, "wait")):
            raise ConfigError(
                "a restart is for one host, and ends this connection; "
                "leave out `all` and `wait`, and follow it at /rollouts/GENERATION"
            )
        history, once = self._history_for(request), request.query.get("once")
        async with self._beginning:
            record = history.recall(once) if once else None
            if record is None:
                record = await self._begin(kind, request)
                if once:
                    history.remember(once, record)
        if _is_set(request, "wait"):
            await self._wait(record, RolloutQuery())
        return Response.json(record.describe(), status_of(record))

    async def _begin(
        self, kind: Literal["reload", "rollback", "restart"], request: Request
    ) -> RolloutRecord:
        if kind == "restart":
            return self._service.restart()
        to = request.query.get("to") if kind == "rollback" else None
        if _is_set(request, "all"):
            return await self._require_fleet().roll_all(kind, to)
        return self._service.reload() if kind == "reload" else await self._service.rollback(to)

    async def _rollout(self, request: Request, generation: str) -> Response:
        record = self._history_for(request).get(int(generation))
        if record is None:
            return _error("there is no record of that rollout", 404)
        query = msgspec.convert(request.query, RolloutQuery, strict=False)
        if query.after is not None:
            await self._wait(record, query)
        return Response.json(record.describe())

    async def _wait(self, record: RolloutRecord, query: RolloutQuery) -> None:
        waiting = asyncio.ensure_future(record.wait(beyond_step=query.after))
        try:
            ends = [waiting, self._closing]
            await asyncio.wait(ends, timeout=query.timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()

    async def _reset(self, request: Request) -> Response:
        if _is_set(request, "all"):
            return Response.json(
                {"state": "reset", "hosts": await self._require_fleet().reset_all()}
            )
        self._service.reset()
        return Response.json({"state": "reset"})

    def _history_for(self, request: Request) -> History:
        return self._require_fleet().history if _is_set(request, "all") else self._master.history

    def _require_fleet(self) -> "Fleet":
        if self._master.fleet is None:
            raise ConfigError("this cluster is not in a fleet; leave out --all, or use --cluster")
        return self._master.fleet

    # Pools and tasks

    async def _scale(self, request: Request) -> Response:
        wanted = msgspec.json.decode(await request.body(), type=ScaleBody)
        self._service.scale(wanted.workers)
        return Response.json({"workers": wanted.workers}, 202)

    async def _stop(self, _: Request) -> Response:
        return Response.json({"state": "stopping", "within": self._service.stop()}, 202)

    async def _switch_service(self, request: Request, name: str, verb: str) -> Response:
        on = verb == "start"
        if _is_set(request, "all"):
            return Response.json(await self._require_fleet().switch_service(name, on))
        self._service.switch_service(name, on)
        return Response.json({"state": "starting" if on else "stopping"}, 202)

    async def _call_task(self, request: Request, task: str) -> Response:
        payload = await request.body() or b"null"
        msgspec.json.decode(payload, type=msgspec.Raw)  # checks it, and builds nothing
        query = msgspec.convert(request.query, CallQuery, strict=False)
        work = Submit(
            id=0,
            task=task,
            pieces=[payload],
            start=0,
            stop=1,
            deadline=time.monotonic() + query.timeout,
            as_json=True,
            key=query.key,
        )
        answered: asyncio.Future[Part | Fault] = asyncio.get_running_loop().create_future()
        job = Job(work, answered.set_result)
        self._master.broker.submit(job)
        try:
            await asyncio.wait([answered], timeout=query.timeout)
        finally:
            self._master.broker.cancel(job)
        answer = answered.result() if answered.done() else timed_out(work)
        if isinstance(answer, Part):
            return Response(answer.results[0], media_type="application/json")
        body = {"error": answer.message, "kind": answer.kind, "traceback": answer.traceback}
        return Response.json(body, _FAULT_STATUS[answer.kind])


def _is_set(request: Request, flag: str, default: str = "0") -> bool:
    return is_on(request.query.get(flag, default))


def _password(credentials: str) -> str | None:
    with suppress(binascii.Error, ValueError):
        return base64.b64decode(credentials).decode().partition(":")[2]
    return None


def _probe(is_well: bool) -> Response:
    return Response(b"ok\n") if is_well else Response(b"not ready\n", 503)


def _error(text: str, status: int) -> Response:
    return Response.json({"error": text}, status)
