"""`rollcluster stack`."""

import json
import re
from argparse import ArgumentParser
from urllib.parse import quote

from rollcluster.cli.client import Client, Json, add_address
from rollcluster.cli.text import counted, duration, indented, one_line, paragraphs

_FROZEN = "It gave no stack: it is stopped, frozen or inside a system call that takes no signal."
# A frame of Python's own library, or of the parts of rollcluster that call the app.
_SCAFFOLDING = re.compile(
    r'  File "(<frozen '
    r"|.*/lib(64)?/python3[.\d]+t?/(?!(site|dist)-packages/)"
    r"|.*/rollcluster/(app|cache|common|engines|runner|tasks|template|wire)/"
    r"|.*-packages/(uvloop|uvicorn)/)"
)


def stack(parser: ArgumentParser, words: list[str]) -> None:
    parser.add_argument(
        "worker", nargs="*", metavar="WORKER", help="a pid, `web 0`, `service:NAME`; else all"
    )
    parser.add_argument("--full", action="store_true", help="with rollcluster's own frames")
    add_address(parser, reports=True)
    options = parser.parse_args(words)
    wanted = quote(" ".join(options.worker), safe="", errors="replace")
    workers = Client(options).get(f"/stacks?worker={wanted}" if wanted else "/stacks")
    if options.json:
        print(json.dumps(workers))
    else:
        reports = [_as_text(worker, options.full) for worker in workers]
        print(paragraphs(*reports) or "no worker is running")


def _as_text(worker: Json, is_full: bool) -> str:
    lines = [
        f"{worker['worker']}: pid {worker['pid']}, generation {worker['generation']}, "
        f"{worker['state']}",
        *(
            f"  {request['method']} {request['path']}, for {duration(request['age'])}"
            for request in worker["running"]
        ),
    ]
    stacks = worker["stacks"]
    if stacks and not is_full:
        stacks = _without_scaffolding(stacks)
    return "\n".join([*map(one_line, lines), indented(stacks or _FROZEN)])


def _without_scaffolding(stacks: str) -> str:
    """Leave out the calls that led to the app's code, and the threads that are in none of it."""
    threads, kept = stacks.strip().split("\n\n"), []
    for thread in threads:
        heading, *frames = thread.split("\n")
        while frames and (_SCAFFOLDING.match(frames[-1]) or "<no Python frame>" in frames[-1]):
            frames.pop()
        if frames:
            kept.append("\n".join([heading, *frames]))
    if others := len(threads) - len(kept):
        kept.append(f"{counted(others, 'thread')} outside the app's code; --full shows all")
    return "\n\n".join(kept)
