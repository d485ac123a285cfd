"""A worker starts and ends as a Python program does, in every engine and pool."""

import gzip
import sys

import pytest

from tests.support.site import until

# All of it at import, and with --preload always, so that the objects are frozen in the template.
PROGRAM = """
    import atexit, contextvars, decimal, gzip

    decimal.getcontext().rounding = decimal.ROUND_HALF_UP
    tenant = contextvars.ContextVar("tenant")
    tenant.set("from the import")
    audit = open("audit.log", "a")
    audit.write("import\\n")

    def event(name):
        if worker.pool:
            note(f"events-{worker.pool}", name)

    class Batch:
        def __del__(self, write=os.write):  # by now, Python has no `open` and no modules
            if self.fd:
                write(self.fd, b"destructor\\n")

    def outlive_main():
        threading.main_thread().join()
        time.sleep(0.1)
        event("thread")

    def on_sigterm(number, frame):
        event("handler")
        sys.exit(0)

    batch = Batch()
    batch.fd = None
    atexit.register(event, "atexit")
    signal.signal(signal.SIGTERM, on_sigterm)
    rollcluster.on_worker_stop(lambda: event("stop hook"))

    @rollcluster.on_worker_start
    def begin():
        global packed
        events = os.path.join(os.environ["NOTES"], f"events-{worker.pool}")
        batch.fd = os.open(events, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        threading.Thread(target=outlive_main).start()
        audit.write(f"{worker.pool}\\n")
        packed = gzip.open(f"{worker.pool}.gz", "wt")
        packed.write("packed")
"""
EVENTS = ["handler", "stop hook", "thread", "atexit", "destructor"]
ROUNDED = "str(round(decimal.Decimal('2.665'), 2))"


def assert_ended_as_programs(site, *pools):
    for pool in pools:
        assert site.notes(f"events-{pool}") == EVENTS, pool
        assert gzip.decompress((site.path / f"{pool}.gz").read_bytes()) == b"packed"
    assert sorted((site.path / "audit.log").read_text().split()) == sorted(["import", *pools])


def test_on_every_engine(site, interface, background):
    site.deploy(1, PROGRAM)
    cluster = site.run(interface, "--preload=always", workers=1)
    with cluster.connect() as connection:
        assert connection.eval(f"{ROUNDED}, tenant.get()") == ["2.67", "from the import"]
        if interface == "asgi":
            connection.get("/eval", b"tenant.set('leaked')" + b" " * 200_000)  # pauses the reading
            assert connection.eval("tenant.get()") == "from the import"
    running = background(cluster.get, "/sleep?s=0.5")
    until(lambda: site.notes("sleeping"))
    assert cluster.stop() == 0
    assert running.result()["version"] == 1
    assert_ended_as_programs(site, "web")


def test_in_the_other_pools_under_start_and_the_scripts_finally_runs_in_each(site):
    site.deploy(1, PROGRAM)
    site.write("work.py", "import rollcluster\n@rollcluster.task\ndef nothing(_): pass")
    cluster = site.script(
        """
        import time, release, rollcluster

        @rollcluster.singleton
        def job():
            release.note("tenants", release.tenant.get())

        def run():
            job()
            while not rollcluster.worker.draining:
                time.sleep(0.02)

        services = {"work": {"module": "work", "workers": 1}}
        try:
            rollcluster.start(run=run, workers=1, preload="always", services=services)
        finally:
            release.note("ran on")
        """
    )
    assert until(lambda: site.notes("tenants")[1:]) == ["from the import"]
    assert cluster.stop() == 0
    audit = site.path / "audit.log"
    audit.write_text("import\n" + audit.read_text().replace("import\n", ""))  # it runs twice
    assert_ended_as_programs(site, "web", "singleton:job", "service:work")
    assert len(site.notes("ran on")) == 3


def test_a_function_that_sets_a_sigterm_handler_is_told_by_it_and_a_thread_is_bounded(site):
    site.deploy()
    cluster = site.script(
        """
        import atexit, signal, threading, time, rollcluster
        from notes import note

        def consume():
            told = []
            signal.signal(signal.SIGTERM, lambda *_: told.append(note("events", "told")))
            atexit.register(note, "events", "atexit")
            threading.Thread(target=time.sleep, args=[999], name="endless").start()
            note("began")
            while not told:
                time.sleep(0.02)
            time.sleep(1.2)  # longer than a function gets that cannot know of the drain
            note("events", "finished")

        rollcluster.start(run=consume, workers=1, graceful_timeout=2)
        """
    )
    until(lambda: site.notes("began"))
    assert cluster.stop() == 0
    assert site.notes("events") == ["told", "finished", "atexit"]
    assert "threads still running (endless)" in cluster.log


def test_a_worker_that_fails_still_runs_exit_handlers(site):
    site.deploy(1, "import atexit\ndef in_factory(): atexit.register(note, 'flushed'); 1 / 0")
    assert site.cli("run", "probe:create_wsgi()", "--port=0", "-w1").returncode == 3
    assert site.notes("flushed")


STARLETTE = """
    import asyncio, contextlib, contextvars, signal
    from notes import note
    from sse_starlette import EventSourceResponse
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    tenant = contextvars.ContextVar("tenant")
    {at_import}

    async def ticks():
        while True:
            yield "tick"
            await asyncio.sleep(0.05)

    async def tidy_slowly():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(1.2)
            note("events", "task")

    @contextlib.asynccontextmanager
    async def lifespan(app):
        told = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.set)
        app.state.task = asyncio.create_task(tidy_slowly())
        yield
        await told.wait()
        note("events", "shutdown")

    def create():
        note("calls")
        loop = {in_factory}
        tenant.set("from the factory")

        async def index(request):
            return JSONResponse([loop is asyncio.get_running_loop(), tenant.get()])

        async def events(request):
            return EventSourceResponse(ticks())

        return Starlette(routes=[Route("/", index), Route("/events", events)], lifespan=lifespan)
"""


@pytest.mark.parametrize(
    ("words", "at_import", "in_factory", "calls"),
    [
        ("shop:create --factory", "", "asyncio.get_running_loop()", 1),
        ("shop:create()", "", "asyncio.get_running_loop()", 2),
        ("shop:create()", "early = asyncio.get_event_loop()", "early", 1),
    ],
    ids=["factory", "called", "import"],
)
def test_an_asgi_app_has_its_loop_and_hears_of_the_stop(site, words, at_import, in_factory, calls):
    if at_import and sys.version_info >= (3, 14):
        pytest.skip("get_event_loop no longer makes a loop")
    site.deploy()
    site.write("shop.py", STARLETTE.format(at_import=at_import, in_factory=in_factory))
    cluster = site.run(*words.split(), "--graceful-timeout=100", workers=1)
    assert cluster.get() == [True, "from the factory"]
    assert len(site.notes("calls")) == calls
    with cluster.connect() as connection:
        connection.request("GET", "/events")
        assert b"tick" in connection.getresponse().readline()
        assert cluster.stop() == 0
    assert site.notes("events") == ["shutdown", "task"]


def test_a_factory_that_cannot_run_in_a_loop_is_called_outside(site):
    site.deploy(1, "def in_factory(): asyncio.run(asyncio.sleep(0))")
    assert site.run("probe:create_wsgi", "--factory", workers=1).get()["version"] == 1


def test_a_child_can_be_terminated_the_moment_it_is_forked(site):
    code = """
        import multiprocessing

        def fork_and_terminate():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
            child.start()
            child.terminate()
            child.join()
            return child.exitcode
    """
    site.deploy(1, code)
    cluster = site.run("wsgi", workers=1)
    assert cluster.eval("[fork_and_terminate() for _ in range(10)]") == [-15] * 10
