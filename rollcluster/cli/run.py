"""`rollcluster run`, `rollcluster gunicorn` and `rollcluster uvicorn`, which become the master."""

import argparse
import os
import sys
import textwrap
from collections.abc import Iterator
from importlib import import_module

import msgspec

from rollcluster.common import discovery, process
from rollcluster.config import flags
from rollcluster.config.apart import apart
from rollcluster.config.fields import SECRETS, Field, fields
from rollcluster.config.invocation import describe_command
from rollcluster.config.line import Line, read_line
from rollcluster.config.options import RUN_SWITCHES
from rollcluster.errors import AppError, ConfigError, RollclusterError
from rollcluster.settings import SECTIONS


def run(parser: argparse.ArgumentParser, words: list[str]) -> None:
    if {"-h", "--help"} & set(words):
        _describe(parser)
        parser.print_help()
    elif {"-v", "--version"} & set(words):
        from importlib.metadata import version

        print("rollcluster", version("rollcluster"))
    else:
        _start("run", words)


def gunicorn(parser: argparse.ArgumentParser, words: list[str]) -> None:
    _start_as_peer("gunicorn", words)


def uvicorn(parser: argparse.ArgumentParser, words: list[str]) -> None:
    _start_as_peer("uvicorn", words)


def _start_as_peer(peer: str, words: list[str]) -> None:
    if asked := {"-h", "--help", "-v", "--version"} & set(words):
        if is_help := bool(asked & {"-h", "--help"}):
            ours = ", ".join(flags.only_ours(peer))
            note = f"These flags of `rollcluster run --help` work here too: {ours}."
            print(textwrap.fill(note, break_on_hyphens=False), end="\n\n", flush=True)
        import_module(f"rollcluster.peers.{peer}").print_own("--help" if is_help else "--version")
    else:
        _start(peer, words)


def _start(command: str, words: list[str]) -> None:
    process.export_import_path(os.environ)
    typed_in = discovery.typed_directory()
    line = apart(lambda: read_line(command, words, typed_in), os.environ)
    launch = describe_command(line.app, line.has("--factory"), line.directory, line.given)
    os.chdir(line.directory)
    if line.has("--check-config") or line.has("--print-config"):
        _check(line)
        return
    if not process.IS_LINUX:
        from rollcluster.app import single
        from rollcluster.app.loader import from_target

        if line.has("--daemon"):
            raise ConfigError("--daemon needs Linux; remove it")
        single.run(line.given, typed_in, lambda: from_target(line.app, line.has("--factory")))
    if line.has("--daemon"):
        from rollcluster.cli import daemon

        log_file = None if line.settings.log_file == "-" else line.settings.log_file
        daemon.detach(log_file, line.has("--enable-stdio-inheritance"))

    from rollcluster.master import main

    main.run(launch, line.settings)


def _check(line: Line) -> None:
    """This process then exits, so the app's code never runs in a master."""
    from rollcluster.app.loader import from_target
    from rollcluster.config.configuration import Configuration
    from rollcluster.peers.active import peers

    configuration = Configuration()
    settings = configuration.apply(line.given, opens_logs=False)
    for text in configuration.warnings + configuration.notes:
        print(text, file=sys.stderr)
    if line.has("--print-config") and peers.command == "gunicorn":
        print(peers.gunicorn.cfg)
    elif line.has("--print-config"):
        for name, value in sorted(msgspec.to_builtins(settings).items()):
            is_hidden = value and name in (*SECRETS, "conf", "cluster")
            print(name, "=", "(hidden)" if is_hidden else msgspec.json.encode(value).decode())
    try:
        from_target(line.app, line.has("--factory"))
    except RollclusterError:
        raise
    except Exception as error:
        raise AppError(f"the import failed\n{process.users_traceback(error)}") from None


def _describe(parser: argparse.ArgumentParser) -> None:
    """Fill the parser, for its help alone."""
    parser.usage = "%(prog)s [MODULE:APP] [options]"
    parser.epilog = (
        "The other flags of gunicorn and uvicorn are known too. Each works, or is accepted with a "
        "line in the log if it has no effect here, or is refused with the remedy."
    )
    parser.add_argument("app", nargs="?", metavar="MODULE:APP", help="or MODULE:FACTORY()")
    for flag, text in RUN_SWITCHES.items():
        short = [each for each, long in flags.ALIASES.items() if long == flag]
        parser.add_argument(*short, flag, action="store_true", help=text)
    groups = {section: parser.add_argument_group(section) for section in SECTIONS}
    for field in fields().values():
        if field.is_table:
            continue
        names = sorted([field.flag, *field.aliases], key=lambda flag: flag.startswith("--"))
        text = " ".join(_help(field))
        if field.type is bool:
            action = argparse.BooleanOptionalAction
            groups[field.section].add_argument(*names, action=action, help=text)
        else:
            groups[field.section].add_argument(*names, metavar="VALUE", help=text)


def _help(field: Field) -> Iterator[str]:
    yield field.description
    if field.takes.startswith("one of"):
        yield f"({field.takes})"
    if field.default:
        yield f"[{field.shown_default}]"
