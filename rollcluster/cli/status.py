"""`rollcluster status`. It reads `ClusterStatus` as JSON, to start quickly."""

import json
import re
import sys
import time
from argparse import ArgumentParser

from rollcluster.cli.client import Client, Json, add_address
from rollcluster.cli.text import (
    age,
    clock,
    counted,
    indented,
    megabytes,
    one_line,
    paragraphs,
    services_table,
    table,
)

SHORT_OF_WORKERS = 4  # the exit code
_ROWS = 5  # of each history
_CAUSES = 3  # of each incident


def status(parser: ArgumentParser, words: list[str]) -> None:
    parser.epilog = f"It exits with {SHORT_OF_WORKERS} unless every pool has all its workers."
    add_address(parser, reports=True)
    parser.add_argument("--watch", action="store_true", help="refresh each second")
    options = parser.parse_args(words)
    client = Client(options)
    if options.watch and options.json:
        while True:
            print(json.dumps(client.get("/status")), flush=True)
            time.sleep(1)
    if options.watch:
        from rollcluster.cli.screen import PATIENCE, watch

        watch(lambda: as_text(client.get("/status", PATIENCE)))
        return
    status = client.get("/status")
    print(json.dumps(status) if options.json else as_text(status), flush=True)
    if not status["at_strength"]:
        sys.exit(SHORT_OF_WORKERS)


def as_text(status: Json) -> str:
    notices = [f"note: {one_line(notice)}" for notice in status["notices"]]
    cache, fleet = status["cache"], status["fleet"]
    entries = counted(cache["entries"], "entry", "entries")
    return paragraphs(
        "\n".join([*headline(status), *notices]),
        _incidents(status),
        _releases(status),
        table([_worker(worker) for worker in status["workers"]]),
        services_table(status["services"]),
        f"cache: {entries}, {megabytes(cache['size'])} of {megabytes(cache['max_size'])}",
        _rollouts(status["rollouts"], "generation", status["time"]),
        _hosts(fleet["hosts"], status["time"]) if fleet else "",
        _rollouts(fleet["rollouts"], "all hosts", status["time"]) if fleet else "",
        _last_traceback(status),
    )


def headline(status: Json) -> list[str]:
    """The state, and a line for each problem."""
    facts = [
        f"{status['name']}: {status['state']}",
        f"generation {status['generation'] or '-'}",
        f"master {status['pid']}",
        f"up {age(status['uptime'])}",
        *status["listening"],
    ]
    problems = [f"problem: {problem}" for problem in status["problems"]]
    return [one_line(line) for line in (", ".join(facts), *problems)]


def worker_state(worker: Json) -> str:
    """A worker that is blocked or frozen still has its place, but it does not serve."""
    return f"silent {age(worker['silent'])}" if worker["silent"] else str(worker["state"])


def _releases(status: Json) -> str:
    rollback, lines = status["rollback"], []
    if status["release"]:
        lines.append(f"release:   {_identity(status['release'])}")
    if status["on_disk"]:
        state = status.get("on_disk_is", "not deployed")
        lines.append(f"on disk:   {_identity(status['on_disk'])} ({state})")
    if rollback["release"] and not rollback["refusal"]:
        line = f"previous:  {_identity(rollback['release'])}"
        if rollback["kept_until"]:
            line += f", kept in memory for {age(rollback['kept_until'] - status['time'])} more"
        lines.append(line)
    if earlier := rollback.get("earlier"):
        lines.append(f"earlier:   {', '.join(map(_short_name, earlier))}")
    return "\n".join(map(one_line, lines))


def _identity(release: Json) -> str:
    if release["revision"]:
        return f"{_short_name(release)} in {release['directory']}"
    return str(release["directory"])


def _short_name(release: Json | None) -> str:
    if release is None:
        return "-"
    name: str = release["revision"] or release["directory"].rpartition("/")[2]
    return re.sub(r"^([0-9a-f]{12})[0-9a-f]{28,}", r"\1", name)


def _worker(worker: Json) -> Json:
    is_importing = worker["pool"] == "importing"  # it has no slot yet
    is_web = worker["pool"] == "web" or is_importing
    return {
        "worker": "new" if is_importing else f"{worker['pool']} {worker['id']}",
        "pid": worker["pid"] or "-",
        "state": "importing" if is_importing else worker_state(worker),
        "generation": worker["generation"],
        "uptime": age(worker["uptime"]),
        "cpu": f"{worker['cpu_percent']:.0f}%",
        "memory": megabytes(worker["memory"]),
        "connections": worker["connections"] if is_web else "-",
        "requests": worker["requests"] if is_web else counted(worker["task_calls"], "call"),
        "errors": worker["errors"] if is_web else counted(worker["task_faults"], "fault"),
    }


def _rollouts(rollouts: list[Json], heading: str, now: float) -> str:
    return table(
        [
            {
                heading: rollout["generation"],
                "kind": rollout["kind"],
                "release": _short_name(rollout["release"]),
                "requested": f"{age(now - rollout['requested'])} ago",
                "state": "partial" if _is_partial(rollout) else rollout["state"],
                "took": "" if rollout["seconds"] is None else f"{rollout['seconds']:.2f}s",
                "detail": _detail(rollout),
            }
            for rollout in rollouts[-_ROWS:]
        ]
    )


def _detail(rollout: Json) -> str:
    if rollout["state"] == "running" and rollout["steps"]:
        return str(rollout["steps"][-1])
    if _is_partial(rollout):
        return f"{', '.join(rollout['skipped'])} was lost, and skipped"
    return rollout["reason"] or ""


def _is_partial(rollout: Json) -> bool:
    return rollout["state"] == "complete" and bool(rollout.get("skipped"))


def _hosts(hosts: list[Json], now: float) -> str:
    return table(
        [
            {
                "other host": host["name"],
                "app": host["app"],
                "state": (
                    f"lost {age(now - host['lost_at'])} ago"
                    if host["lost_at"]
                    else host.get("state", host["health"]["state"])
                ),
                "release": _short_name(host["health"]["release"]),
                "problems": "; ".join(host["health"]["problems"]),
            }
            for host in hosts
        ]
    )


def _incidents(status: Json) -> str:
    """Those of other hosts too. An upgrade replaces this command before the master, hence `get`."""
    hosts = status["fleet"]["hosts"] if status["fleet"] else []
    found = list(status.get("incidents", ()))
    for host in hosts:
        found += (each | {"host": host["name"]} for each in host["health"].get("incidents", ()))
    found.sort(key=lambda incident: (incident["end"] is None, incident["start"]))
    lines = []
    for incident in found[-_ROWS:]:
        where = f" on {incident['host']}" if "host" in incident else ""
        start, end = clock(incident["start"]), incident["end"]
        when = f"from {start} to {clock(end)}" if end else f"since {start}"
        if incident["latest"] == incident["start"]:
            when = f"at {start}"
        releases = " and ".join(map(_short_name, incident["releases"])) or "-"
        lines.append(f"incident:  {incident['summary']}{where}, {when}, release {releases}")
        for cause in sorted(incident["causes"], key=lambda cause: -cause["count"])[:_CAUSES]:
            release = _short_name(cause["release"]) if len(incident["releases"]) > 1 else None
            last = ", ".join(filter(None, [clock(cause["latest"]), cause["worker"], release]))
            lines.append(f"{cause['count']:>9}  {cause['text']} (last: {last})")
    return "\n".join(map(one_line, lines))


def _last_traceback(status: Json) -> str:
    crash = status["crashes"][-1] if status["crashes"] else None
    if not (crash and crash["traceback"] and status["time"] - crash["time"] < 3600):
        return ""
    heading = f"the last crash, of {crash['worker']} at {clock(crash['time'])}: {crash['reason']}"
    return f"{one_line(heading)}\n{indented(crash['traceback'])}"
