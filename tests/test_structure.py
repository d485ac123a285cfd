"""Imports run one way, and the names that users import stay cheap."""

import ast
import sys

from tests.support.site import ROOT

PACKAGE = ROOT / "rollcluster"
IDENTITY = "worker's identity"  # `rollcluster.worker` itself, which imports nothing
# Each may import only from itself and from those before it.
LAYERS = [
    "errors", "settings", IDENTITY, "background", "descriptors", "logline", "logindex", "registry",
    "signatures", "hashring", "wire", "config", "hooks", "runtime", "cache", "cache_sync",
    "locator", "engines", "tasks", "worker", "launch", "master", "fleet", "control", "main",
    "contrib", "cli", "__main__",
]  # fmt: skip
PURE = [
    "master/rollout.py", "master/roster.py", "master/canary.py", "cache/ledger.py",
    "tasks/dispatch.py", "tasks/estimates.py", "fleet/records.py",
]  # fmt: skip


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    backward, count = [], 0
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = LAYERS.index(file.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for name in imported_by(file):
            if name.startswith("rollcluster."):
                layer = IDENTITY if name == "rollcluster.worker" else name.split(".")[1]
                count += 1
                if LAYERS.index(layer) > own:
                    backward.append(f"{file.relative_to(PACKAGE)} imports {name}")
    assert count > 300
    assert backward == []


def test_the_pure_cores_import_no_clock_and_no_io():
    for name in PURE:
        libraries = {each.partition(".")[0] for each in imported_by(PACKAGE / name)}
        assert not libraries & {"asyncio", "logging", "socket", "subprocess", "threading", "time"}


def test_engines_and_nats_are_named_only_by_their_own_code():
    homes = {
        "gunicorn": {"engines"},
        "granian": {"engines"},
        "uvicorn": {"engines", "control"},
        "nats": {"fleet"},
    }
    for file in PACKAGE.rglob("*.py"):
        for library in {name.partition(".")[0] for name in imported_by(file)} & homes.keys():
            assert file.parent.name in homes[library], file


def test_status_imports_nothing_heavy_and_every_public_name_exists(site):
    code = (
        "import sys, rollcluster.cli.status; print(*sys.modules); "
        "[getattr(rollcluster, name) for name in dir(rollcluster)]"
    )
    result = site.execute(sys.executable, "-c", code)
    assert result.returncode == 0, result.stderr
    assert not set(result.stdout.split()) & {"asyncio", "msgspec", "psutil", "inspect"}
