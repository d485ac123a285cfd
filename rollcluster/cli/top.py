"""`rollcluster top`."""

import json
import sys
from argparse import ArgumentParser

from rollcluster.cli.client import Client, Json, add_address
from rollcluster.cli.screen import PATIENCE, watch
from rollcluster.cli.status import headline, worker_state
from rollcluster.cli.text import counted, duration, paragraphs, table

_RATE_SECONDS = 10  # as for the percentiles
_MAX_INTERVAL = 3600


def top(parser: ArgumentParser, words: list[str]) -> None:
    add_address(parser, reports=True)
    parser.add_argument("--once", action="store_true", help="print once, as it does into a pipe")
    parser.add_argument(
        "--interval", type=float, default=1, metavar="SECONDS", help="between refreshes [1]"
    )
    options = parser.parse_args(words)
    if not 0.1 <= options.interval <= _MAX_INTERVAL:
        parser.error(f"--interval takes from 0.1 to {_MAX_INTERVAL} seconds")
    client = Client(options)

    def report() -> str:
        status = client.get("/status?memory=0", PATIENCE)
        load = summarize(status, client.get("/traffic", PATIENCE))
        return json.dumps(load) if options.json else as_text(status, load)

    if options.once or options.json or not sys.stdout.isatty():
        print(report())
    else:
        watch(report, options.interval)


def summarize(status: Json, traffic: list[list[float]]) -> Json:
    """The load on the web workers, which is also what `--json` prints."""
    web = _web_workers(status)
    serving = [worker for worker in web if worker["state"] == "serving"]
    running = [
        {"worker": f"web {worker['id']}", "pid": worker["pid"], **request}
        for worker in web
        for request in worker["running"]
    ]
    requests, errors = _rates(traffic)
    return {
        "requests_per_second": requests,
        "errors_per_second": errors,
        "latency": _percentiles(status["latency"]),
        "queue_wait": _percentiles(status["queue_wait"]),
        "threads": sum(worker["threads"] for worker in serving),
        "busy_threads": sum(worker["busy_threads"] for worker in serving),
        "queued": sum(worker["queued"] for worker in web),
        "backlog": status["backlog"],
        "in_flight": sum(worker["in_flight"] for worker in web),
        "running": sorted(running, key=lambda request: (_is_stream(request), -request["age"])),
    }


def as_text(status: Json, load: Json) -> str:
    rates = f"{load['requests_per_second']:.1f}/s, of which {load['errors_per_second']:.1f}/s 5xx"
    now = [f"{load['in_flight']} in flight"]
    waiting = [f"{load['backlog']} to be accepted"]
    if load["threads"]:
        now.append(f"{load['busy_threads']} of {counted(load['threads'], 'thread')} busy")
        waiting.append(f"{load['queued']} for a thread")
    figures = [
        f"requests:    {rates}, in the last {_RATE_SECONDS}s",
        f"latency:     {_percentiles_text(load['latency'])}",
        f"queue wait:  {_percentiles_text(load['queue_wait'])}",
        f"running:     {', '.join(now)}",
        f"waiting:     {', '.join(waiting)}",
    ]
    return paragraphs(
        "\n".join(headline(status)),
        "\n".join(figures),
        _requests(load),  # before the workers, which can be more than a screen holds
        table([_worker(worker) for worker in _web_workers(status)]),
    )


def _is_stream(request: Json) -> bool:
    return bool(request.get("is_stream"))


def _web_workers(status: Json) -> list[Json]:
    return [worker for worker in status["workers"] if worker["pool"] == "web"]


def _rates(traffic: list[list[float]]) -> tuple[float, float]:
    """Of requests and of errors."""
    samples = traffic[-_RATE_SECONDS - 1 :]
    if len(samples) < 2:
        return 0, 0
    began, requests_before, errors_before, *_ = samples[0]
    ended, requests, errors, *_ = samples[-1]
    seconds = ended - began
    return (requests - requests_before) / seconds, (errors - errors_before) / seconds


def _percentiles(timings: Json) -> Json:
    return {name: timings[name] for name in ("p50", "p90", "p99")}


def _percentiles_text(percentiles: Json) -> str:
    if percentiles["p50"] is None:
        return "-"
    return "  ".join(f"{name} {duration(seconds)}" for name, seconds in percentiles.items())


def _requests(load: Json) -> str:
    text = table(
        [
            {
                "age": duration(request["age"]),
                "worker": request["worker"],
                "pid": request["pid"],
                "request": f"{request['method']} {request['path']}"
                + (" (a stream)" if _is_stream(request) else ""),
            }
            for request in load["running"]
        ]
    )
    unlisted = load["in_flight"] - len(load["running"])
    return f"{text}\nand {unlisted} more" if unlisted > 0 else text


def _worker(worker: Json) -> dict[str, object]:
    return {
        "worker": f"web {worker['id']}",
        "pid": worker["pid"] or "-",
        "state": worker_state(worker),
        "cpu": f"{worker['cpu_percent']:.0f}%",
        "connections": worker["connections"],
        "in flight": worker["in_flight"],
        "threads": worker["threads"] or "-",
        "queued": worker["queued"] if worker["threads"] else "-",
    }
