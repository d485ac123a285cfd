"""`rollcluster nodes` and `rollcluster hub`."""

import json
import os
import sys
from argparse import ArgumentParser
from pathlib import Path

from rollcluster.cli.client import Client, add_address
from rollcluster.cli.text import table
from rollcluster.errors import ConfigError
from rollcluster.logs.line import printable


def nodes(parser: ArgumentParser, words: list[str]) -> None:
    add_address(parser, reports=True)
    options = parser.parse_args(words)
    status = Client(options).get("/status")
    rows = [
        {"node": node["name"]}
        | {column: node[column] for column in ("app", "generation", "weight")}
        | {column: " ".join(node[column]) for column in ("addresses", "services")}
        for node in status["nodes"]
    ]
    print(json.dumps(status["nodes"]) if options.json else printable(table(rows)))
    if status["fleet"] and not status["fleet"]["connected"]:
        print(printable(f"NATS is out of reach: {status['fleet']['problem']}"), file=sys.stderr)


def hub(parser: ArgumentParser, words: list[str]) -> None:
    from rollcluster.config.load import NO_SECRET
    from rollcluster.config.options import check
    from rollcluster.fleet import hub

    parser.add_argument("-b", "--bind", default="127.0.0.1:4222", help="HOST:PORT [%(default)s]")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="HOST:PORT",
        help=f"another hub's --bind; hubs talk on that port + {hub.ROUTE_PORT_OFFSET}",
    )
    parser.add_argument("--data", default="rollcluster-hub", help="its directory [%(default)s]")
    parser.add_argument("--certfile", help="TLS certificate, for hosts and for other hubs")
    parser.add_argument("--keyfile", help="TLS private key")
    parser.add_argument("--ca", help="the authority that signed the other hubs' certificates")
    options = parser.parse_args(words)
    given = check({"secret": os.environ.get("ROLLCLUSTER_SECRET") or None}, "ROLLCLUSTER_SECRET")
    if not given:
        raise ConfigError(NO_SECRET)
    files = {"cert_file": options.certfile, "key_file": options.keyfile, "ca_file": options.ca}
    tls = {name: os.path.abspath(path) for name, path in files.items() if path}
    if tls and not (options.certfile and options.keyfile):
        raise ConfigError("TLS needs both --certfile and --keyfile")
    hub.run(given["secret"], options.bind, options.peer, Path(options.data).absolute(), tls)
