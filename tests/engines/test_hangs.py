"""A request that passes `timeout` is answered, raises in the app, and is counted and shown."""

import time

import pytest

from tests.support.site import is_alive, until

HANGS = """
    import ctypes, re

    def in_python(): os.read(os.pipe()[0], 1)
    def in_c(): ctypes.CDLL(None).system(b"exec sleep 5")
    def with_the_gil(): re.match("(a+)+$", "a" * 60 + "b")

    def status(path):
        try:
            if path != "/":
                note("calls", path)
                globals()[path[1:]]()
        except BaseException as error:
            note("raised", type(error).__name__)
            raise
        return 200
"""


@pytest.mark.parametrize(
    ("interface", "flags", "raised"),
    [
        ("wsgi", [], "SystemExit"),
        ("asgi", [], "LoopBlocked"),
        ("wsgi", ["--engine=gevent"], "SystemExit"),
    ],
    ids=["wsgi", "asgi", "gevent"],
)
def test_each_kind_of_hang_gets_a_500_and_a_new_worker(site, interface, flags, raised):
    site.deploy(1, HANGS)
    cluster = site.run(interface, "--timeout=0.5", *flags, workers=1)
    for count, path in enumerate(["/in_python", "/with_the_gil", "/in_c"], 1):
        old, began = cluster.get()["pid"], time.monotonic()
        assert cluster.request(path)[0] == 500
        assert time.monotonic() - began < 4.5
        assert site.notes("raised") == [raised] * min(count, 2)
        cluster.wait_for_log(f"is hung: a request made no progress for 0.5s (GET {path})")
        until(lambda old=old: cluster.pids() not in ([], [old]))
    assert len(site.notes("calls")) == 3
    assert "/in_python" in site.cli("status").stdout


def test_one_thread_of_several_may_take_its_time_but_all_get_the_grace_period(site, background):
    cluster = site.run("wsgi", "--threads=2", "--timeout=0.5", "--graceful-timeout=1.5", workers=1)
    (old,) = cluster.pids()
    finishing = background(cluster.eval, "wait_for_note('go')")
    cluster.wait_for_log("(POST /eval), and runs on")
    assert cluster.get()["pid"] == old
    assert "recycling" not in cluster.log
    endless = background(cluster.request, "/sleep?s=1000")
    until(lambda: cluster.pids(state="draining"))
    site.note("go")
    assert finishing.result() is None
    assert endless.result()[0] == 500
    until(lambda: not is_alive(old))
