"""`rollcluster cache`."""

import json
import os
import socket
import struct
import sys
from argparse import ArgumentParser, Namespace
from uuid import UUID

from rollcluster import cache_sync
from rollcluster.app.context import context
from rollcluster.cache.client.codec import MISSING
from rollcluster.cli.client import Client, add_address
from rollcluster.cli.text import megabytes, parse_json, table
from rollcluster.errors import CacheError, ConfigError
from rollcluster.logs.line import printable

_ID_TYPES = {"str": str, "int": int, "uuid": UUID}
_ACTIONS = {
    "get": "Print a value as JSON",
    "save": "Store a JSON value",
    "delete": "Remove an entry",
    "list": "Print a store's ids",
    "stats": "Show each store's size",
}


def cache(parser: ArgumentParser, words: list[str]) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    for name, summary in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary)
        add_address(action, reports=True)
        action.add_argument("--store", default="default")
        if name in ("get", "save", "delete"):
            action.add_argument("id")
            action.add_argument("--id-type", choices=_ID_TYPES, default="str")
        if name == "save":
            action.add_argument("value", help="""JSON, such as 42 or '"text"'""")
            action.add_argument("--ttl", type=float, metavar="SECONDS")
    options = parser.parse_args(words)
    status = Client(options).get("/status")
    if options.action == "stats":
        print(json.dumps(status["cache"]) if options.json else _stats(status["cache"]["stores"]))
        return
    _become_owner(str(status["address"]))
    context.attach(lambda: str(status["address"]))
    sys.path.append(os.path.realpath(status["directory"]))  # for values of the app's own classes
    _act(cache_sync.store(options.store), options)


def _become_owner(address: str) -> None:
    """Reading a value unpickles it, so root must not: the app's user could have it run anything."""
    if os.geteuid() != 0:
        return
    with socket.socket(socket.AF_UNIX) as master:
        master.connect("\0" + address)
        _, uid, gid = struct.unpack(
            "3I", master.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
    if uid != 0:
        os.setgroups([])
        os.setgid(gid)
        os.setuid(uid)


def _act(store: cache_sync.Store, options: Namespace) -> None:
    if options.action == "list":
        ids = store.keys()
        lines = [json.dumps(ids, default=str)] if options.json else map(str, ids)
        sys.stdout.writelines(printable(line) + "\n" for line in lines)
        return
    try:
        id = _ID_TYPES[options.id_type](options.id)
    except ValueError:
        raise ConfigError(f"{options.id!r} is not a valid {options.id_type}; correct it") from None
    if options.action == "delete":
        store.delete(id)
    elif options.action == "save":
        store.save(id, parse_json(options.value), options.ttl)
    elif (data := store.get(id, MISSING)) is MISSING:
        raise CacheError(f"{store.name} has no entry {id!r}; see `rollcluster cache list`")
    else:
        try:
            print(json.dumps(data, default=repr))
        except (TypeError, ValueError):  # keys or cycles that JSON cannot show
            print(json.dumps(repr(data)))


def _stats(stores: dict[str, dict[str, int]]) -> str:
    rows: list[dict[str, object]] = [
        {"store": name, **stats}
        | {"size": megabytes(stats["size"])}
        | {"max_size": megabytes(stats["max_size"]) if stats["max_size"] else "-"}
        for name, stats in stores.items()
    ]
    return table(rows) or "the cache is empty"
