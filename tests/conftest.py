from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings

from tests.support.site import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def site():
    with Site() as site:
        yield site
        for program in site.started:
            print(program.log[-6000:])  # shown if the test has failed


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
