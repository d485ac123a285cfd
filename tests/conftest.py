import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings

from tests.support.site import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# rollcluster logs a fault of its own and serves on, so a test could pass without noticing it.
OWN_FAULT = re.compile(
    r"speaks another version of|could not be handled|Exception in callback|"
    r"(\] \w+\.[\w.<>]+|handling \w+|HTTP/2|a transfer|the control API|with NATS) failed|"
    r"the master failed to carry out"
)


@pytest.fixture
def site(request):
    with Site() as site:
        yield site
        for program in reversed(site.started):
            program.end()
        logs = [program.log for program in site.started]
    for log in logs:
        print(log[-6000:])  # shown if the test has failed
    if not request.node.get_closest_marker("causes_faults"):
        assert [line for log in logs for line in log.splitlines() if OWN_FAULT.search(line)] == []


@pytest.fixture(params=["asgi", "wsgi"])
def interface(request):
    return request.param


@pytest.fixture(params=["auto", "always"], ids=["default", "preload"])
def preload(request):
    return f"--preload={request.param}"


@pytest.fixture
def background():
    """Call it like a function to run one in a thread; it returns the future."""
    pool = ThreadPoolExecutor(64)
    yield pool.submit
    pool.shutdown(wait=False, cancel_futures=True)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
