"""The control API's routes."""

import asyncio
import base64
import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

import msgspec

from rollcluster.control import dashboard
from rollcluster.control.http import CLIENT_FAULTS, Request, Response
from rollcluster.control.service import status_of
from rollcluster.control.status import read_stacks, read_status
from rollcluster.errors import ConfigError, NotRunning, RollclusterError
from rollcluster.master.history import History, RolloutRecord
from rollcluster.master.parts import Master
from rollcluster.master.processes.monitor import SHUTDOWN_ALLOWANCE
from rollcluster.settings import Deadline
from rollcluster.tasks.faults import timed_out
from rollcluster.tasks.server.dispatch import Job
from rollcluster.wire.messages import WEB, is_on
from rollcluster.wire.tasks import Fault, Part, Submit

if TYPE_CHECKING:
    from rollcluster.fleet.commands import FleetCommands

log = logging.getLogger("rollcluster")

_Kind = Literal["reload", "rollback", "restart"]

_OK = Response(b"ok\n")
_PROBES = ("/live", "/ready")
_READ_ONLY = (
    *dashboard.FILES,
    *("/status", "/traffic", "/metrics", "/hashring/nodes", "/hashring/nodes/get"),
)
_POST_ONLY = ("rollback", "restart", "scale", "services", "tasks", "stop")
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
        self._beginning = asyncio.Lock()
        self._closing: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def guarded(self, request: Request) -> Response:
        """Browsers log in by Basic authentication, with the token as the password."""
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        is_browser, is_our_page = scheme.lower() == "basic", "x-rollcluster" in request.headers
        if request.path in _PROBES:
            return await self.trusting(request)
        token = _password(offered) if is_browser else offered.strip()
        if not self._master.access.is_token(token):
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

    def end_waits(self) -> None:
        """Those who wait for a rollout get its present state, and can ask the next master."""
        self._closing.set_result(None)

    async def _route(self, request: Request) -> Response:
        master, method = self._master, request.method.replace("HEAD", "GET")
        if file := dashboard.FILES.get(request.path):
            return file
        match method, *request.path.split("/")[1:]:
            case "GET", "live":
                return _OK
            case "GET", "ready":
                return _OK if master.health.is_ready else Response(b"not ready\n", 503)
            case "GET", "metrics":
                from rollcluster.control import metrics  # 2 MB, which most masters never need

                text = metrics.render(await read_status(master))
                return Response(text, media_type=metrics.CONTENT_TYPE)
            case "GET", "status":
                with_memory = is_on(request.query.get("memory", "1"))
                return Response.json(await read_status(master, with_memory=with_memory))
            case "GET", "traffic":
                return Response.json(list(master.statistics.traffic))
            case "GET", "stacks":
                return Response.json(await read_stacks(master, request.query.get("worker")))
            case "GET", "token":
                return Response.json({"token": master.access.token})
            case "GET", "hashring", *_:
                status, body = master.directory.ring.answer(request.path, request.query_string)
                return Response(body, status.value, "application/json")
            case "GET", "rollouts", generation if generation.isdecimal() and len(generation) < 19:
                return await self._rollout(request, int(generation))
            case "GET" | "POST", "reload":
                return await self._roll(request, "reload")
            case "POST", "rollback":
                return await self._roll(request, "rollback")
            case "POST", "restart":
                return await self._roll(request, "restart")
            case "GET" | "POST", "reload-reset":
                return await self._reset(request)
            case "POST", "scale":
                wanted = msgspec.json.decode(await request.body(), type=ScaleBody)
                master.supervisor.scale(WEB, wanted.workers)
                return Response.json(wanted, 202)
            case "POST", "services", name, "start" | "stop" as verb:
                return await self._switch_service(request, name, on=verb == "start")
            case "POST", "tasks", task:
                return await self._call_task(request, task)
            case "POST", "stop":
                return self._stop()
            case _, name, *_ if name in _POST_ONLY and method != "POST":
                return _error("this route takes POST", 405)._replace(headers={"allow": "POST"})
        return _error(f"the control API has no route {method} {request.path}", 404)

    # Rollouts

    async def _roll(self, request: Request, kind: _Kind) -> Response:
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
        return Response.json(record.status, status_of(record))

    async def _begin(self, kind: _Kind, request: Request) -> RolloutRecord:
        if kind == "restart":
            return self._master.restart.request()
        supervisor = self._master.supervisor
        to = request.query.get("to") if kind == "rollback" else None
        if _is_set(request, "all"):
            return await self._require_fleet().roll_all(kind, to)
        return supervisor.reload() if kind == "reload" else await supervisor.rollback(to)

    async def _rollout(self, request: Request, generation: int) -> Response:
        record = self._history_for(request).get(generation)
        if record is None:
            return _error("there is no record of that rollout", 404)
        query = msgspec.convert(request.query, RolloutQuery, strict=False)
        if query.after is not None:
            await self._wait(record, query)
        return Response.json(record.status)

    async def _wait(self, record: RolloutRecord, query: RolloutQuery) -> None:
        waiting = asyncio.ensure_future(record.wait(beyond_step=query.after))
        try:
            ends = [waiting, self._closing]
            await asyncio.wait(ends, timeout=query.timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()

    async def _reset(self, request: Request) -> Response:
        if _is_set(request, "all"):
            hosts = await self._require_fleet().reset_all()
            return Response.json({"state": "reset", "hosts": hosts})
        self._master.supervisor.reset()
        return Response.json({"state": "reset"})

    def _history_for(self, request: Request) -> History:
        return self._require_fleet().history if _is_set(request, "all") else self._master.history

    def _require_fleet(self) -> "FleetCommands":
        if self._master.fleet is None:
            raise ConfigError("this cluster is not in a fleet; leave out --all, or use --cluster")
        return self._master.fleet.commands

    # Pools and tasks

    def _stop(self) -> Response:
        shutdown, settings = self._master.shutdown, self._master.releases.settings
        shutdown.request()
        within = shutdown.delay_left + settings.graceful_timeout + 2 * SHUTDOWN_ALLOWANCE
        return Response.json({"state": "stopping", "within": within}, 202)

    async def _switch_service(self, request: Request, name: str, *, on: bool) -> Response:
        if _is_set(request, "all"):
            return Response.json(await self._require_fleet().switch_service(name, on))
        self._master.supervisor.switch_service(name, on)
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


def _is_set(request: Request, flag: str) -> bool:
    return is_on(request.query.get(flag))


def _password(credentials: str) -> str | None:
    with suppress(ValueError):
        return base64.b64decode(credentials).decode().partition(":")[2]
    return None


def _error(text: str, status: int) -> Response:
    return Response.json({"error": text}, status)
