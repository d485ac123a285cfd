"""The parts of the contract that rest on uvicorn's private names, on the oldest that we allow."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

from tests.engines import test_engines as contract
from tests.engines import test_limits as limits
from tests.support.site import ROOT

LOWEST = Path(sys.prefix, "lowest")  # scripts/test installs them there

raw = contract.raw


@pytest.fixture(autouse=True)
def oldest_libraries(site):
    assert LOWEST.exists(), "run scripts/test, which installs the oldest uvicorn and websockets"
    site.env["PYTHONPATH"] = str(LOWEST)


def test_these_are_the_floors(site):
    needs = " ".join(
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    floors = [re.search(rf"\b{name}>=([\d.]+)", needs)[1] for name in ("uvicorn", "websockets")]
    code = "import uvicorn, websockets; print(uvicorn.__version__, websockets.__version__)"
    found = site.execute(sys.executable, "-c", code).stdout.split()
    assert [re.sub(r"(\.0)+$", "", version) for version in found] == floors


def test_connections_move(site, background):
    contract.test_idle_and_busy_connections_move_and_the_old_worker_leaves(site, "asgi", background)


def test_pipelining(site, raw, background):
    contract.test_endless_pipelining_is_answered_in_order_across_reloads(
        site, "asgi", raw, background
    )


def test_tls(site):
    contract.test_tls_connections_get_an_announced_close_and_the_new_certificate(site, "asgi")


def test_websockets(site):
    contract.test_a_websocket_gets_a_last_message_and_code_1012(site)


def test_limits(site):
    limits.test_a_request_past_a_limit_is_refused_and_keep_alive_may_be_off(site)


def test_settings(site):
    limits.test_uvicorn_honours_the_settings_of_headers_and_websockets(site)
