"""The commands that steer a running cluster."""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from typing import Any
from urllib.parse import quote

from rollcluster.cli.client import TIMEOUT, Client, add_address
from rollcluster.common.control_socket import is_listening
from rollcluster.errors import AppError, NotRunning, RollclusterError
from rollcluster.logs.line import printable

_POLL = 0.02
_LONG_POLL = 10
_MOVE_WAIT = 1


def reload(parser: ArgumentParser, words: list[str]) -> None:
    _roll("reload", _parse_rollout(parser, words, for_fleets=True))


def rollback(parser: ArgumentParser, words: list[str]) -> None:
    parser.add_argument("--to", metavar="RELEASE", help="an earlier one, as status names it")
    _roll("rollback", _parse_rollout(parser, words, for_fleets=True))


def restart(parser: ArgumentParser, words: list[str]) -> None:
    _roll("restart", _parse_rollout(parser, words, for_fleets=False))


def reset(parser: ArgumentParser, words: list[str]) -> None:
    add_address(parser)
    parser.add_argument("--all", action="store_true", help="every host")
    options = parser.parse_args(words)
    hosts = Client(options).post(f"/reload-reset?all={options.all}").get("hosts", {})
    print(printable("\n".join(f"{host}: {outcome}" for host, outcome in hosts.items())) or "reset")
    if missed := [host for host, outcome in hosts.items() if outcome != "reset"]:
        raise RollclusterError(printable(f"{', '.join(missed)} was not reset; see its status"))


def stop(parser: ArgumentParser, words: list[str]) -> None:
    add_address(parser)
    client = Client(parser.parse_args(words))
    patience = client.post("/stop").get("within", 0) + 2 * TIMEOUT
    deadline = time.monotonic() + patience
    while is_listening(client.path):
        if time.monotonic() > deadline:
            raise RollclusterError(f"the master still runs after {patience:.0f}s; see its log")
        time.sleep(_POLL)
    print("stopped")


def scale(parser: ArgumentParser, words: list[str]) -> None:
    parser.add_argument("workers", type=int)
    add_address(parser)
    options = parser.parse_args(words)
    client = Client(options)
    client.post("/scale", {"workers": options.workers})
    wait_for_size(client, "web")


def token(parser: ArgumentParser, words: list[str]) -> None:
    add_address(parser)
    print(Client(parser.parse_args(words)).get("/token")["token"])


def wait_for_size(client: Client, name: str) -> None:
    """A worker that never becomes ready is killed, so its slot ends in a crash loop."""
    while True:
        status = client.get("/status?memory=0")
        if status["state"] == "stopping":
            raise NotRunning("the cluster is stopping")
        workers = [w for w in status["workers"] if w["pool"] == name and w["state"] == "serving"]
        pool = status["strength"].get(name)
        if pool is None or len(workers) == pool["wanted"]:
            print(f"{name} has {len(workers)} workers")
            return
        if pool["is_failing"]:
            raise RollclusterError(printable(pool["cause"]))
        time.sleep(_POLL)


def _parse_rollout(parser: ArgumentParser, words: list[str], *, for_fleets: bool) -> Namespace:
    add_address(parser, reports=True)
    parser.add_argument("--no-wait", action="store_true", help="return once it is requested")
    if for_fleets:
        parser.add_argument("--all", action="store_true", help="every host, one at a time")
    return parser.parse_args(words, Namespace(all=False, to=None))


def _roll(kind: str, options: Namespace) -> None:
    def say(text: str) -> None:
        if not options.json:
            print(printable(text), flush=True)

    client, scope = Client(options), f"all={options.all}"
    to = f"&to={quote(options.to, safe='', errors='replace')}" if options.to else ""
    rollout, shown = client.post(f"/{kind}?{scope}{to}"), 0
    if rollout["state"] == "queued":
        say(f"generation {rollout['generation']} waits for the reload in progress")
    while True:
        for step in rollout["steps"][shown:]:
            say(step)
        shown = len(rollout["steps"])
        if options.no_wait or rollout["state"] in ("complete", "failed"):
            break
        query = f"{scope}&after={shown}&timeout={_LONG_POLL}"
        rollout = _get_across_restart(client, f"/rollouts/{rollout['generation']}?{query}")
    if options.json:
        print(json.dumps(rollout))
    if rollout["state"] == "failed":
        if rollout["traceback"]:
            print(printable(rollout["traceback"]), file=sys.stderr)
        if "the new master has taken over" in rollout["steps"]:
            kind = "the master was replaced, but the app's reload"
        raise AppError(f"{kind} failed: {printable(rollout['reason'])}")
    if rollout["state"] == "complete" and rollout.get("skipped"):
        lost = ", ".join(rollout["skipped"])
        warning = f"{kind} partial: {lost} is lost and was skipped, so it may serve other code"
        print(printable(warning), file=sys.stderr)
    elif rollout["state"] == "complete":
        revision = (rollout.get("release") or {}).get("revision")
        say(f"{kind} complete in {rollout['seconds']:.2f}s" + (f": {revision}" if revision else ""))


def _get_across_restart(client: Client, path: str) -> Any:
    """A master that is being replaced may cut a connection, and the next one may move."""
    try:
        return client.get(path)
    except NotRunning:
        time.sleep(_MOVE_WAIT)
        return client.get(path)
