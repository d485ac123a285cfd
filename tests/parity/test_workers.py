"""What an app does at import, in a request and at exit comes out as it does under its peer."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.site import until

WORKERS = 2
PEERS = {
    "gunicorn": f"gunicorn app:wsgi --workers {WORKERS}",
    "uvicorn": f"uvicorn app:asgi --workers {WORKERS}",
}

# Each request waits for one in every other worker, and answers with what `shop.look` gives.
APP = f"""
    import json, os
    import shop
    from notes import meet

    def answer(path):
        if path == "/all":
            meet("workers", {WORKERS})
        return json.dumps({{"pid": os.getpid(), **shop.look(path)}}).encode()

    def wsgi(environ, start_response):
        start_response("200 OK", [])
        return [answer(environ["PATH_INFO"])]

    async def asgi(scope, receive, send):
        if scope["type"] == "http":
            await send({{"type": "http.response.start", "status": 200, "headers": []}})
            await send({{"type": "http.response.body", "body": answer(scope["path"])}})
"""

SHOP = """
    import atexit, builtins, ctypes, functools, gc, gzip, importlib.machinery, multiprocessing
    import os, pickle, random, secrets, socket, subprocess, sys, tempfile, threading, time, uuid
    import weakref
    from concurrent.futures import ThreadPoolExecutor
    from notes import NOTES, note

    note("imports")
    PID = os.getpid()
    DRAWN = [uuid.uuid4().hex, secrets.token_hex(), random.random(), random.Random().random()]
    STANDARD = [
        os.urandom, os.getpid, os.fork, os.register_at_fork, atexit.register, uuid.uuid4,
        random.Random.seed, threading.Thread.start, builtins.__import__, tempfile.mkdtemp,
        importlib.machinery.PathFinder.find_spec, importlib.machinery.SourceFileLoader.get_data,
        importlib.machinery.SourceFileLoader.exec_module,
    ]
    AT_IMPORT = {
        "homes": [each.__module__ for each in STANDARD],
        "finders": [getattr(each, "__name__", type(each).__name__) for each in sys.meta_path],
        "main thread": threading.current_thread() is threading.main_thread(),
    }
    ticker = threading.Thread(target=time.sleep, args=[999], daemon=True)
    ticker.start()
    questions = socket.socket(type=socket.SOCK_DGRAM)
    questions.bind(("127.0.0.1", 0))
    scratch = tempfile.TemporaryDirectory(dir=".")
    helper = subprocess.Popen("cat", stdin=subprocess.PIPE)
    executor = ThreadPoolExecutor(1)

    class Hooked(importlib.machinery.SourceFileLoader):
        def exec_module(self, module):
            super().exec_module(module)
            module.IS_HOOKED = True

    finder = importlib.machinery.FileFinder(__path__[0], (Hooked, [".py"]))
    sys.path_importer_cache[__path__[0]] = finder
    from shop import handlers

    # At exit
    EVENTS = os.open(NOTES / f"exit-{PID}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def event(text, write=os.write, fd=EVENTS):
        write(fd, f"{text}\\n".encode())

    class Link:
        is_closed = False
        def __del__(self):
            self.is_closed = True

    class Batch:
        def __init__(self):
            self.link, self.event = Link(), event
        def __del__(self):
            self.event(f"destructor, with its link closed: {self.link.is_closed}")

    def outlive_main():
        threading.main_thread().join()
        event("thread")

    audit = open(NOTES / f"audit-{PID}", "w")
    audit.write("unflushed")
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    (NOTES / f"c-handler-{PID}").touch()
    removed = ctypes.c_void_p(libc.strdup(bytes(NOTES / f"c-handler-{PID}")))
    getattr(libc, "__cxa_atexit")(libc.unlink, removed, None)
    atexit.register(event, "first handler")
    atexit.register(event, "second handler")
    weakref.finalize(ticker, event, "finalizer")
    batches = []

    def look(path):
        batches.append(Batch())
        threading.Thread(target=outlive_main, daemon=False).start()
        if (child := os.fork()) == 0:
            os._exit(7)
        return {
            "own": [*DRAWN, questions.getsockname()[1], scratch.name, helper.pid],
            "alike": {
                **AT_IMPORT,
                "collector": [gc.isenabled(), gc.get_threshold()],
                "imported here": PID == os.getpid(),
                "thread lives": ticker.is_alive(),
                "helper lives": helper.poll() is None,
                "executor works": executor.submit(len, "ab").result(),
                "pickles": bool(pickle.dumps(functools.partial(os.urandom, 8))),
                "hooked": handlers.IS_HOOKED,
                "child's code": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]),
            },
            "parent": os.getppid(),
        }
"""


def from_every_worker(server):
    """A worker that waits in a request takes no other, so each of these finds another."""
    with ThreadPoolExecutor(WORKERS) as pool:
        answers = []
        for number in range(1, WORKERS + 1):
            answers.append(pool.submit(server.get, "/all"))
            until(lambda number=number: len(server.site.notes("workers")) >= number, 60)
    return [answer.result() for answer in answers]


@pytest.mark.parametrize(
    ("peer", "home"),
    [
        ("gunicorn", "."),
        ("gunicorn", "site-packages"),
        ("uvicorn", "."),
        ("uvicorn", "site-packages"),
    ],
)
def test_import_request_and_exit(parity, peer, home):
    parity.write("app.py", APP)
    parity.write(f"{home}/shop/__init__.py", SHOP)
    parity.write(f"{home}/shop/handlers.py", "IS_HOOKED = False")

    def observe(server):
        site, answers = server.site, from_every_worker(server)
        server.stop()
        pids = [answer["pid"] for answer in answers]
        return {
            "imports": len(site.notes("imports")),
            "distinct": [len(set(each)) for each in zip(*(a["own"] for a in answers), strict=True)],
            "alike": [answer["alike"] for answer in answers],
            "parent is the master": [answer["parent"] == server.pid for answer in answers],
            "exits": [site.notes(f"exit-{pid}") for pid in pids],
            "files": [site.notes(f"audit-{pid}") for pid in pids],
            "left": [each.name for each in site.base.glob("*/[ct][-m][hp]*")],
        }

    theirs, ours = parity.observe(PEERS[peer], observe, "run", env={"PYTHONPATH": home})
    assert ours["distinct"] == [WORKERS] * 7
    assert ours["exits"][0] == [
        "thread",
        "second handler",
        "first handler",
        "finalizer",
        "destructor, with its link closed: False",
    ]
    assert (ours["files"], ours["left"]) == ([["unflushed"]] * WORKERS, [])
    if peer == "uvicorn":  # its workers die of the signal that they raise again, with no exit
        theirs |= {name: ours[name] for name in ("exits", "files", "left")}
    assert ours == theirs


def test_first_run_setup_is_not_repeated_for_a_replaced_worker(parity):
    parity.write("app.py", APP)
    parity.write("seed.py", "import notes, time; time.sleep(0.1); notes.note('seeded')")
    parity.write(
        "shop.py",
        """
        import os, sqlite3
        if not os.path.exists("shop.db"):
            import seed
        database = sqlite3.connect("shop.db", isolation_level=None)
        database.execute("create table if not exists orders (id)")

        def look(path):
            database.execute("insert into orders values (1)")
            return {"orders": database.execute("select count(*) from orders").fetchone()[0]}
        """,
    )

    def observe(server):
        answers = [server.get() for _ in range(3)]
        pids = {answer["pid"] for answer in answers}
        return [answer["orders"] for answer in answers], len(pids), len(server.site.notes("seeded"))

    line = "gunicorn app:wsgi --workers 1 --max-requests 1"
    assert parity.compare(line, observe, command="run") == ([1, 2, 3], 3, 1)


def test_preload_shares_the_import_but_not_djangos_views(parity):
    parity.write(
        "app.py",
        """
        import os
        from django.conf import settings
        from django.core.wsgi import get_wsgi_application
        settings.configure(ROOT_URLCONF="views", ALLOWED_HOSTS=["*"], SECRET_KEY=str(os.getpid()))
        wsgi = get_wsgi_application()
        """,
    )
    parity.write(
        "views.py",
        f"""
        import os
        from django.conf import settings
        from django.http import JsonResponse
        from django.urls import path
        from notes import meet
        PID = os.getpid()

        def who(request):
            meet("workers", {WORKERS})
            return JsonResponse({{"settings": settings.SECRET_KEY, "views": PID}})

        urlpatterns = [path("all", who)]
        """,
    )

    def observe(server):
        answers = from_every_worker(server)
        return [len({answer[part] for answer in answers}) for part in ("settings", "views")]

    assert parity.compare(f"{PEERS['gunicorn']} --preload", observe, command="run") == [1, WORKERS]


def test_a_handler_reloads_and_stops_the_server_through_its_parent(parity):
    parity.write("app.py", APP)
    parity.write(
        "shop.py",
        """
        import os
        def look(path):
            if path[1:].isdigit():
                os.kill(os.getppid(), int(path[1:]))
            return {}
        """,
    )

    def observe(server):
        old = server.get(f"/{signal.SIGHUP:d}")["pid"]
        until(lambda: server.get()["pid"] != old)
        server.get(f"/{signal.SIGTERM:d}")
        return server.wait(60)

    assert parity.compare("gunicorn app:wsgi --workers 1", observe, command="run") == 0


def test_a_child_that_the_app_forks_exits_with_its_own_code(parity):
    parity.write("app.py", APP)
    parity.write(
        "shop.py",
        """
        import os, sys
        if (child := os.fork()) == 0:
            sys.exit(7)
        CODE = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        look = lambda path: {"code": CODE}
        """,
    )
    line = "gunicorn app:wsgi --workers 1"
    assert parity.compare(line, lambda server: server.get()["code"], command="run") == 7
