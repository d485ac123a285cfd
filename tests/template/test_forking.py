"""What workers have from their template, with `--preload` and without."""

import os
import re
import signal
import sys
import sysconfig
import threading
import zipapp
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy

from tests.support.site import is_alive, until


def test_a_crashed_worker_returns_to_its_release_after_the_files_were_overwritten(site, preload):
    hook = """
        import sys
        from importlib.machinery import FileFinder, SourceFileLoader

        class Checking(SourceFileLoader):
            def exec_module(self, module):
                super().exec_module(module)
                module.CHECKED = True

        sys.path_importer_cache[__path__[0]] = FileFinder(__path__[0], (Checking, [".py"]))
        """
    site.write("package/__init__.py", hook)
    site.write("package/hooked.py", "VERSION = 1")
    removed = site.write("views.py", "VERSION = 1")
    site.deploy(1, "import package.hooked as hooked\ndef in_factory(): import views")
    cluster = site.run("wsgi", preload)
    question = (
        "release.VERSION, hooked.VERSION, hooked.CHECKED, sys.modules['views'].VERSION, "
        "release.__file__, sys.modules['views'].__file__"
    )
    before = cluster.eval(question)

    site.deploy(2, "raise RuntimeError")
    site.write("package/hooked.py", "VERSION = 2")
    removed.unlink()
    assert cluster.try_reload()["state"] == "failed"
    for victim in cluster.pids()[1], cluster.status()["templates"][0]["pid"], cluster.pids()[0]:
        os.kill(victim, signal.SIGKILL)
        until(lambda victim=victim: len(set(cluster.pids()) - {victim}) == 2)
    assert [each.eval(question) for each in cluster.each_worker()] == [before] * 2


def test_a_script_leaves_nothing_of_its_first_run_and_may_turn_preload_on(site):
    site.deploy()
    script = """
        import os, subprocess, tempfile, time
        import probe, rollcluster
        from notes import note
        from prometheus_client import Counter
        from rollcluster.contrib import prometheus

        prometheus.setup("metrics")
        scratch = tempfile.TemporaryDirectory(dir=".")
        probe.SCOPE.update(ORDERS=Counter("orders", ""), render=prometheus.render, V=1)
        probe.SCOPE.update(IMPORTER=os.getpid())
        if not rollcluster.worker.generation:
            note("helper", subprocess.Popen(["sleep", "100"]).pid)
        rollcluster.start(probe.create_wsgi, workers=1, port=0, preload="auto")
        """
    cluster = site.script(script)
    assert len(list(site.path.glob("tmp*"))) == 1
    until(lambda: not is_alive(int(site.notes("helper")[0])))
    cluster.eval("ORDERS.inc(5)")
    site.write("main.py", script.replace("V=1", "V=2"))
    (old,) = cluster.pids()
    os.kill(old, signal.SIGTERM)
    until(lambda: not is_alive(old))
    assert cluster.eval("ORDERS.inc() or V, IMPORTER == os.getpid()") == [1, True]
    assert "orders_total 6.0" in cluster.eval("render().decode()")
    assert "stops before its successor" not in cluster.log  # each has a lock of its own

    site.write("main.py", script.replace('"auto"', '"always"'))
    cluster.reload()
    assert cluster.eval("IMPORTER") == cluster.status()["templates"][0]["pid"]


def test_preload_shares_the_import_and_warns_once_of_what_forks_cannot_share(site):
    site.deploy(
        1,
        """
        import logging, random, secrets, socket
        import numpy
        note("imports")
        SECRET = secrets.token_hex()
        numpy.ones((300, 300)) @ numpy.ones((300, 300))
        numpy.random.random()
        logging.basicConfig(filename="app.log")
        statsd = socket.socket(type=socket.SOCK_DGRAM)
        cache_sync.on_change(print)
        cache_sync.add("seed", 1)
        if VERSION > 1:
            numpy.random.seed(7)
            threading.Thread(target=time.sleep, args=[99], name="ticker", daemon=True).start()
            data, database = open("probe.py"), socket.socket()
        """,
    )
    cluster = site.run("wsgi", "--preload", env={"OPENBLAS_NUM_THREADS": "2"})
    assert (len(site.notes("imports")), "WARNING" in cluster.log) == (1, False)
    draws = (
        "SECRET, random.random(), numpy.random.random(), (numpy.eye(300) @ numpy.eye(300)).sum()"
    )
    columns = zip(*(each.eval(draws) for each in cluster.each_worker()), strict=True)
    assert [len(set(column)) for column in columns] == [1, 2, 2, 1]

    release = site.path / "release.py"
    release.write_text(release.read_text().replace("VERSION = 1", "VERSION = 2"))
    cluster.reload()
    (warning,) = [line for line in cluster.log.splitlines() if "WARNING" in line]
    assert re.search(r"a thread \(ticker\), an open file \(.*probe.py\), a socket;", warning)
    for each in cluster.each_worker():
        assert each.eval("numpy.random.random()") == numpy.random.RandomState(7).random()


def test_the_log_says_when_preload_would_save_much_memory(site):
    site.deploy(1, "model = b'x' * 300_000_000")
    site.run("wsgi").wait_for_log("--preload can save up to")


def test_an_imports_traceback_shows_only_the_apps_frames(site, preload):
    cluster = site.run("wsgi", preload, workers=1)
    site.deploy(2, "import rest")
    site.write("rest.py", "import os\nos.urandom(-1)")
    files = re.findall(r'File ".*?(\w+\.py|<.*>)"', cluster.try_reload()["traceback"])
    assert files == ["probe.py", "release.py", "rest.py"]


def test_a_zipapp_that_brings_its_own_packages_serves(site):
    site.deploy()
    packages = sysconfig.get_path("purelib")
    main = f"import site; site.addsitedir({packages!r})\nfrom rollcluster.cli import main; main()"
    site.write("bundle/__main__.py", main)
    zipapp.create_archive(site.path / "bundle", site.path / "shop.pyz")
    bare_python = os.path.realpath(sys.executable)
    cluster = site.launch(bare_python, "shop.pyz", "run", "probe:wsgi", "-w1", "--port=0")
    cluster.reload()
    assert cluster.get()["generation"] == 2


def test_with_one_thread_the_app_stays_on_the_main_thread(site):
    cluster = site.run("wsgi")
    assert cluster.eval("threading.current_thread() is threading.main_thread()")


def test_work_left_to_a_thread_is_finished_before_the_worker_exits(site, interface):
    cluster = site.run(interface, workers=1)
    cluster.eval("threading.Timer(1.5, note, ['sent']).start()")
    assert cluster.stop() == 0
    assert site.notes("sent")


def test_a_ticker_and_an_opentelemetry_exporter_work_in_each_worker_and_flush(site):
    exported = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            exported.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        site.deploy(
            1,
            f"""
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            exporter = OTLPSpanExporter("http://127.0.0.1:{collector.server_port}/v1/traces")
            provider = TracerProvider()
            provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=10**6))

            def tick():
                while True:
                    note("ticks", os.getpid())
                    time.sleep(0.05)

            threading.Thread(target=tick, daemon=True).start()
            """,
        )
        cluster = site.run("wsgi", env={"NO_PROXY": "127.0.0.1"})
        pids = cluster.pids()
        until(lambda: all(site.notes("ticks").count(str(pid)) > 3 for pid in pids))
        for each in cluster.each_worker():
            each.eval("provider.get_tracer('t').start_span(f'span-{os.getpid()}').end()")
        assert cluster.stop() == 0
        collector.shutdown()
    assert all(b"span-%d" % pid in b"".join(exported) for pid in pids)


def test_a_grpc_channel_opened_at_import_works_across_a_reload(site):
    server = grpc.server(ThreadPoolExecutor(2))
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        site.deploy(
            1,
            f"""
            import grpc
            channel = grpc.insecure_channel("127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
            echo = channel.unary_unary("/test/Echo")
            echo(b"at import", timeout=10)
            """,
        )
        cluster = site.run("wsgi")
        old = cluster.pids()
        for _ in range(2):
            calls = [
                each.eval("echo(b'hi', timeout=10).decode()") for each in cluster.each_worker()
            ]
            assert calls == ["hi", "hi"]
            cluster.reload()
        until(lambda: not any(map(is_alive, old)), timeout=10)
    finally:
        server.stop(0).wait()


def test_a_preloaded_worker_imports_nothing_more(site, interface):
    site.deploy(1, "before = set(); os.register_at_fork(before=lambda: before.update(sys.modules))")
    cluster = site.run(interface, "--preload", workers=1)
    assert cluster.eval("sorted(sys.modules.keys() - before)") == []
