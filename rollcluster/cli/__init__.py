"""The `rollcluster` command.

It uses argparse and imports only the module of the command that was asked for: `status` has to
start about as fast as Python does, and the usual frameworks take ten times that to import.
"""

import argparse
import os
import sys
from importlib import import_module
from typing import NoReturn

from rollcluster.errors import ConfigError, RollclusterError

# A command is the function of that name in its module.
COMMANDS = {
    "run": ("run", "Run an app as a cluster"),
    "gunicorn": ("run", "The same, from a gunicorn line and with gunicorn's defaults"),
    "uvicorn": ("run", "The same, from a uvicorn line and with uvicorn's defaults"),
    "reload": ("steer", "Replace the workers, one at a time, with the code now on disk"),
    "rollback": ("steer", "Return to the previous release"),
    "restart": ("steer", "Replace the master too, for a new rollcluster or new fixed settings"),
    "reset": ("steer", "Abandon a stuck rollout, and end any crash back-off"),
    "stop": ("steer", "Finish the running requests and stop"),
    "status": ("status", "Show whether the cluster is well, its release and its workers"),
    "top": ("top", "Watch the requests in flight, the queue and the latency"),
    "stack": ("stack", "Print the code that each worker is running now"),
    "scale": ("steer", "Set the number of web workers"),
    "token": ("steer", "Print the token for /reload and the dashboard"),
    "logs": ("logs", "Search the indexed log"),
    "cache": ("cache", "Read and change the cache"),
    "service": ("tasks", "Start, stop and list task services"),
    "send": ("tasks", "Call a task, with JSON in and out"),
    "nodes": ("fleet", "List the hosts of the fleet"),
    "hub": ("fleet", "Run a NATS server for a fleet"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see `{self.prog} --help`")


def main() -> None:
    try:
        _run(sys.argv[1:])
        sys.stdout.flush()
    except RollclusterError as error:
        print(f"rollcluster: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as with `| head`
        os._exit(141)


def _run(words: list[str]) -> None:
    if not words or words[0] not in COMMANDS:
        _overview(words)
    name, (module, summary) = words[0], COMMANDS[words[0]]
    parser = Parser(prog=f"rollcluster {name}", description=summary, allow_abbrev=False)
    getattr(import_module(f"{__name__}.{module}"), name)(parser, words[1:])


def _overview(words: list[str]) -> NoReturn:
    from importlib.metadata import version

    parser = Parser(prog="rollcluster", description="A process cluster for WSGI and ASGI apps.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('rollcluster')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(words or ["--help"])
    parser.error("put the command first")
