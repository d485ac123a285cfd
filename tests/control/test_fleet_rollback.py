"""Which hosts a rollback of all hosts leaves alone."""

import pytest

from rollcluster.control.model import HostHealth, Identity, LastChange
from rollcluster.control.rollback import staying


def host(code, previous=None, time=0, was_rollback=False):
    change = previous and LastChange(
        time=time, was_rollback=was_rollback, previous=Identity(previous), previous_code=previous
    )
    return HostHealth(state="serving", code=code, last_change=change)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        pytest.param(host("v2", "v1", 1), host("v2", "v1", 2), "", id="a whole deploy"),
        pytest.param(host("v2", "v1", 2), host("v1", "v0", 1), "b", id="half a deploy"),
        pytest.param(host("v2", "v1", 2), host("v1"), "b", id="a host that began on the old one"),
        pytest.param(host("v1", "v2", 2, True), host("v2", "v1", 1), "a", id="half a rollback"),
        pytest.param(host("v1", "v2", 1, True), host("v1", "v2", 2, True), "", id="a whole one"),
        pytest.param(host("v1", "v1", 2), host("v1", "v0", 1), "b", id="one host's settings"),
    ],
)
def test_no_host_goes_a_release_too_far(a, b, expected):
    assert staying({"a": a, "b": b}) == set(expected)


def test_hosts_that_serve_the_named_release_stay():
    commits = {name: HostHealth(state="serving", release=Identity("/", name * 40)) for name in "ab"}
    assert staying(commits, to="b" * 12) == {"b"}
