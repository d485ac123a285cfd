"""Which process may import what, and that the names that users import stay cheap."""

import ast
import sys
from collections import Counter
from graphlib import TopologicalSorter

from tests.support.site import ROOT

PACKAGE = ROOT / "rollcluster"
TREES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        file.read_text()
    )
    for file in PACKAGE.rglob("*.py")
}
APPS_SIDE = ("template", "runner", "engines", "app", "cache.client", "tasks.client")
MASTERS_SIDE = ("master", "control", "fleet", "cache.server", "tasks.server")
PURE = (
    "master.rollout", "tasks.server.dispatch", "tasks.server.estimates", "fleet.state",
    "fleet.snapshots", "cache.state", "cache.memory", "cache.server.options", "cache.locks",
    "cache.limits", "master.incidents", "control.rollback",
)  # fmt: skip
IMPURE = {"asyncio", "logging", "select", "signal", "socket", "subprocess", "threading", "time"}


def named_by(node):
    """All that it imports when it runs, in functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield node.module
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from named_by(child)


def within(names, parts):
    assert {f"rollcluster.{part}" for part in parts} <= TREES.keys()
    prefixes = tuple(f"rollcluster.{part}." for part in parts)
    return sorted(name for name in names if f"{name}.".startswith(prefixes))


def reached_from(parts):
    """Every name that these parts import, directly or not, with the module that asks for it."""
    waiting, reached = within(TREES, parts), {}
    assert waiting
    while waiting:
        module = waiting.pop()
        for name in [*named_by(TREES[module]), module.rpartition(".")[0]]:
            if name not in reached:
                reached[name] = module
                if name in TREES:
                    waiting.append(name)
    return reached


def test_the_master_imports_nothing_of_the_apps_processes():
    reached = reached_from(MASTERS_SIDE)
    assert {name: reached[name] for name in within(reached, APPS_SIDE)} == {}


def test_a_worker_imports_nothing_of_the_masters():
    reached = reached_from([*APPS_SIDE, "peers", "contrib"])
    assert {name: reached[name] for name in within(reached, MASTERS_SIDE[:3])} == {}


def test_no_modules_import_each_other_in_a_circle():
    """Even for their types alone."""
    needs = {
        module: {name for node in ast.walk(tree) for name in named_by(node)}
        & TREES.keys() - {module}
        for module, tree in TREES.items()
        if module != "rollcluster"  # it loads each public name at its first use
    }
    TopologicalSorter(needs).prepare()


def test_the_pure_modules_import_no_clock_and_no_io():
    reached = reached_from(PURE)
    assert {name: reached[name] for name in reached.keys() & IMPURE} == {}


def test_engines_and_nats_are_named_only_by_their_own_code():
    homes = {
        "gunicorn": ["peers"],
        "uvicorn": ["engines", "peers"],
        "nats": ["fleet"],
    }
    for library, parts in homes.items():
        users = [name for name, tree in TREES.items() if library in map(top, named_by(tree))]
        assert sorted(users) == within(users, parts)


def top(name):
    return name.partition(".")[0]


def test_each_class_name_means_one_thing():
    adapters = within(TREES, ["contrib"])  # the libraries that they serve choose their names
    names = Counter(
        node.name
        for module, tree in TREES.items()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and module not in adapters
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_status_imports_nothing_heavy_and_every_public_name_exists(site):
    code = (
        "import sys, rollcluster.cli.status; print(*sys.modules); "
        "[getattr(rollcluster, name) for name in dir(rollcluster)]"
    )
    result = site.execute(sys.executable, "-c", code)
    assert result.returncode == 0, result.stderr
    assert not set(result.stdout.split()) & {"asyncio", "msgspec", "psutil", "inspect"}
