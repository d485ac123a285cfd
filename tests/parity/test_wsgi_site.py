"""A Flask site with exports, a one-time download, a hanging view and an error tracker."""

import hashlib
import time

import pytest

from tests.support.site import until

SITE = """
    import os, time
    import flask
    from notes import note

    site = flask.Flask(__name__)

    @site.get("/export/<letter>")
    def export(letter):
        with open(f"export-{os.getpid()}.csv", "w") as file:
            file.write(letter * 12_000_000)
        return flask.send_file(os.path.abspath(file.name))

    @site.get("/once")
    def once():
        try:
            yield from [bytes(100_000)] * 200
            note("once", "whole")
        except GeneratorExit:
            note("once", "cancelled")

    @site.get("/hang")
    def hang():
        time.sleep(1000)

    @site.get("/slow")
    def slow():
        time.sleep(2.5)
        return "done"

    def app(environ, start_response):
        try:
            return site(environ, start_response)
        except BaseException as error:
            note("tracker", type(error).__name__)
            raise
"""


def download(server):
    with server.connect() as first, server.connect() as second:
        first.request("GET", "/export/a")
        answer = first.getresponse()
        second.request("GET", "/export/b")
        time.sleep(0.3)  # for the second to rewrite the file, if the server lets it begin
        bodies = answer.read(), second.getresponse().read()
    return [hashlib.sha1(body).hexdigest() for body in bodies]


def cancel(server):
    with server.connect() as connection:
        connection.request("GET", "/once")
        with connection.getresponse() as answer:
            answer.read(1000)
            time.sleep(0.3)  # for the generator to run ahead, if the server lets it
    return until(lambda: server.site.notes("once"))


def test_one_thread(parity):
    def observe(server):
        seen = download(server), cancel(server), server.request("/hang")[0]
        return *seen, until(lambda: server.site.notes("tracker"))

    parity.write("app.py", SITE)
    exports = [hashlib.sha1(letter * 12_000_000).hexdigest() for letter in (b"a", b"b")]
    seen = parity.compare("gunicorn app:app --timeout 2", observe)
    assert seen == (exports, ["cancelled"], 500, ["SystemExit"])


@pytest.mark.parametrize("flags", ["--threads 4", "-k gevent"])
def test_a_request_may_outlast_the_timeout_if_it_holds_up_no_other(parity, flags):
    parity.write("app.py", SITE)
    seen = parity.compare(
        f"gunicorn app:app --timeout 2 {flags}",
        lambda server: (cancel(server), server.request("/slow")),
    )
    assert seen == (["cancelled"], (200, "done"))
