"""What only the granian adapter has to get right."""

import sys

HURRIED = """
    import os, socket, time
    from http.client import HTTPConnection
    from wsgiref.simple_server import demo_app
    from rollcluster.engines.granian_wsgi import GranianWsgiEngine
    from rollcluster.settings import Settings

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that granian's thread starts late
    for _ in range(20):
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setblocking(False)
        client = HTTPConnection(*listener.getsockname(), timeout=10)
        engine = GranianWsgiEngine(demo_app, Settings(), [listener.detach()], print)
        engine.accept()
        engine.withdraw()
        client.request("GET", "/")
        time.sleep(0.01)  # lets that thread meet the decoy; the test holds without it
        engine.accept()
        print(client.getresponse().status, flush=True)
    os._exit(0)
"""


def test_it_may_be_parked_at_once_and_then_serves_a_client_that_waited(site):
    result = site.execute(sys.executable, site.write("hurried.py", HURRIED))
    assert result.stdout.split() == ["200"] * 20, result.stderr
