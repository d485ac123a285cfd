"""The control API's routes."""

import asyncio
import base64
import binascii
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rollcluster.control import dashboard
from rollcluster.control.service import status_of
from rollcluster.control.status import read_status
from rollcluster.errors import ConfigError, NotRunning, PayloadTooLarge, RollclusterError
from rollcluster.master.history import History, RolloutRecord
from rollcluster.master.parts import Master
from rollcluster.settings import Deadline
from rollcluster.tasks.faults import timed_out
from rollcluster.tasks.server.dispatch import Job
from rollcluster.wire.messages import is_on
from rollcluster.wire.tasks import MAX_PAYLOAD, Fault, Part, Submit

if TYPE_CHECKING:
    from rollcluster.fleet.member import FleetMember as Fleet

_PROBES = ("/live", "/ready")
_READ_ONLY = (
    *dashboard.PATHS,
    *("/status", "/traffic", "/metrics", "/hashring/nodes", "/hashring/nodes/get"),
)
_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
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
    """`app` trusts its caller, and `guarded` is for TCP."""

    def __init__(self, master: Master) -> None:
        self._master = master
        self._service = master.service
        self._beginning = asyncio.Lock()
        self._closing: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.app = Starlette(
            routes=[
                *dashboard.ROUTES,
                Route("/live", self._live),
                Route("/ready", self._ready),
                Route("/metrics", self._metrics),
                Route("/status", self._status),
                Route("/traffic", self._traffic),
                Route("/stacks", self._stacks),
                Route("/reload", self._reload, methods=["GET", "POST"]),
                Route("/rollback", self._rollback, methods=["POST"]),
                Route("/restart", self._restart, methods=["POST"]),
                Route("/reload-reset", self._reset, methods=["GET", "POST"]),
                Route("/rollouts/{generation:int}", self._rollout),
                Route("/scale", self._scale, methods=["POST"]),
                Route("/services/{name}/start", self._switch_service, methods=["POST"]),
                Route("/services/{name}/stop", self._switch_service, methods=["POST"]),
                Route("/tasks/{task}", self._call_task, methods=["POST"]),
                Mount("/hashring", master.directory.ring.asgi),
                Route("/stop", self._stop, methods=["POST"]),
                Route("/token", self._token),
                Route("/record", self._record),
            ],
            exception_handlers={
                RollclusterError: _refuse,
                msgspec.DecodeError: _refuse,
                Exception: _apologise,
            },
        )

    async def guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Browsers log in by Basic authentication, with the token as the password."""
        request = Request(scope)
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        is_browser, is_our_page = scheme.lower() == "basic", "x-rollcluster" in request.headers
        answer: ASGIApp = self.app
        if scope["path"] in _PROBES:
            pass
        elif not self._service.is_token(_password(offered) if is_browser else offered.strip()):
            answer = _json({"error": "this needs the token; `rollcluster token` prints it"}, 401)
            if not is_our_page:  # or the browser would prompt at every poll
                answer.headers["www-authenticate"] = 'Basic realm="rollcluster"'
        elif is_browser and not (scope["path"] in _READ_ONLY or is_our_page):
            # A browser adds the password to any site's requests. It sends another site's own
            # headers only after a preflight, which we never pass.
            answer = _json({"error": "send the token as 'Authorization: Bearer TOKEN'"}, 403)
        await answer(scope, receive, send)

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
        return _json(await read_status(self._master, with_memory=with_memory))

    async def _traffic(self, _: Request) -> Response:
        return _json(list(self._master.statistics.traffic))

    async def _stacks(self, request: Request) -> Response:
        return _json(await self._service.stacks(request.query_params.get("worker")))

    async def _token(self, _: Request) -> Response:
        return _json({"token": self._service.token()})

    async def _record(self, _: Request) -> Response:
        return _json(self._master.resources.registration.describe())

    # Rollouts

    async def _reload(self, request: Request) -> Response:
        return await self._roll(request, "reload")

    async def _rollback(self, request: Request) -> Response:
        return await self._roll(request, "rollback")

    async def _restart(self, request: Request) -> Response:
        if _is_set(request, "all") or _is_set(request, "wait"):
            raise ConfigError(
                "a restart is for one host, and ends this connection; "
                "leave out `all` and `wait`, and follow it at /rollouts/GENERATION"
            )
        return await self._roll(request, "restart")

    async def _roll(
        self, request: Request, kind: Literal["reload", "rollback", "restart"]
    ) -> Response:
        history, once = self._history_for(request), request.query_params.get("once")
        async with self._beginning:
            record = history.recall(once) if once else None
            if record is None:
                record = await self._begin(kind, request)
                if once:
                    history.remember(once, record)
        if _is_set(request, "wait"):
            await self._wait(record, RolloutQuery())
        return _json(record.describe(), status_of(record))

    async def _begin(
        self, kind: Literal["reload", "rollback", "restart"], request: Request
    ) -> RolloutRecord:
        if kind == "restart":
            return self._service.restart()
        to = request.query_params.get("to") if kind == "rollback" else None
        if _is_set(request, "all"):
            return await self._require_fleet().roll_all(kind, to)
        return self._service.reload() if kind == "reload" else await self._service.rollback(to)

    async def _rollout(self, request: Request) -> Response:
        record = self._history_for(request).get(request.path_params["generation"])
        if record is None:
            return _json({"error": "there is no record of that rollout"}, 404)
        query = msgspec.convert(dict(request.query_params), RolloutQuery, strict=False)
        if query.after is not None:
            await self._wait(record, query)
        return _json(record.describe())

    async def _wait(self, record: RolloutRecord, query: RolloutQuery) -> None:
        waiting = asyncio.ensure_future(record.wait(beyond_step=query.after))
        try:
            ends = [waiting, self._closing]
            await asyncio.wait(ends, timeout=query.timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()

    async def _reset(self, request: Request) -> Response:
        if _is_set(request, "all"):
            return _json({"state": "reset", "hosts": await self._require_fleet().reset_all()})
        self._service.reset()
        return _json({"state": "reset"})

    def _history_for(self, request: Request) -> History:
        return self._require_fleet().history if _is_set(request, "all") else self._master.history

    def _require_fleet(self) -> "Fleet":
        if self._master.fleet is None:
            raise ConfigError("this cluster is not in a fleet; leave out --all, or use --cluster")
        return self._master.fleet

    # Pools and tasks

    async def _scale(self, request: Request) -> Response:
        wanted = msgspec.json.decode(await _read_body(request), type=ScaleBody)
        self._service.scale(wanted.workers)
        return _json({"workers": wanted.workers}, 202)

    async def _stop(self, _: Request) -> Response:
        return _json({"state": "stopping", "within": self._service.stop()}, 202)

    async def _switch_service(self, request: Request) -> Response:
        name, on = request.path_params["name"], request.url.path.endswith("/start")
        if _is_set(request, "all"):
            return _json(await self._require_fleet().switch_service(name, on))
        self._service.switch_service(name, on)
        return _json({"state": "starting" if on else "stopping"}, 202)

    async def _call_task(self, request: Request) -> Response:
        payload = await _read_body(request) or b"null"
        msgspec.json.decode(payload, type=msgspec.Raw)  # checks it, and builds nothing
        query = msgspec.convert(dict(request.query_params), CallQuery, strict=False)
        work = Submit(
            id=0,
            task=request.path_params["task"],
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
            return Response(answer.results[0], headers=_HEADERS, media_type="application/json")
        body = {"error": answer.message, "kind": answer.kind, "traceback": answer.traceback}
        return _json(body, _FAULT_STATUS[answer.kind])


async def _refuse(_: Request, error: Exception) -> Response:
    usual = 503 if isinstance(error, NotRunning) else 400
    return _json({"error": str(error)}, _FAULT_STATUS.get(type(error).__name__, usual))


async def _apologise(_: Request, error: Exception) -> Response:
    """Starlette raises it again afterwards, so it reaches the log."""
    return _json({"error": f"the master failed with {type(error).__name__}; see its log"}, 500)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_PAYLOAD:
            raise PayloadTooLarge(f"the body is over {MAX_PAYLOAD} bytes; send less")
    return bytes(body)


def _is_set(request: Request, flag: str, default: str = "0") -> bool:
    return is_on(request.query_params.get(flag, default))


def _password(credentials: str) -> str | None:
    with suppress(binascii.Error, ValueError):
        return base64.b64decode(credentials).decode().partition(":")[2]
    return None


def _probe(is_well: bool) -> Response:
    text, status_code = ("ok\n", 200) if is_well else ("not ready\n", 503)
    return Response(text, status_code, _HEADERS, "text/plain")


def _json(content: Any, status_code: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status_code, _HEADERS, "application/json")
