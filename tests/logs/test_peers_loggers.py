"""Under `run` the log is ours, but the recipes for the peers' loggers still work."""

import json
import signal

import pytest

from tests.support.site import COMMAND, until

SHOP = """
    import logging, re

    def hide(value):
        return re.sub("token=[^& ]*", "token=x", value) if type(value) is str else value

    def redact(record):
        if isinstance(record.args, dict):
            record.args.update({key: hide(value) for key, value in record.args.items()})
        else:
            record.args = tuple(map(hide, record.args))
        return "/healthz" not in record.getMessage()

    for name in "gunicorn.access", "uvicorn.access":
        logging.getLogger(name).addFilter(redact)
    log = logging.getLogger("shop")
    log.handlers = [*logging.getLogger("gunicorn.error").handlers, logging.FileHandler("shop.log")]
    log.setLevel(logging.getLogger("gunicorn.error").level)

    def wsgi(environ, start_response):
        log.info("mark")
        print('{"as": "written"}', file=environ["wsgi.errors"])
        start_response("200 OK", [("X-Stock", "3")])
        return [b"hello"]

    async def asgi(scope, receive, send):
        assert scope["type"] == "http"
        log.info("mark")
        logging.getLogger("uvicorn.error").info("through uvicorn's")
        await send({"type": "http.response.start", "status": 200, "headers": [(b"x-stock", b"3")]})
        await send({"type": "http.response.body", "body": b"hello"})
"""
BROWSER = {"Referer": "/cart", "User-Agent": 'a "b"'}


@pytest.mark.parametrize("form", ["ours", "given"])
def test_the_access_line_passes_the_apps_filters(site, interface, form):
    site.write("shop.py", SHOP)
    given = ["--access-logformat", "%(m)s %(U)s %(q)s %(b)s %(f)s %({x-stock}o)s"] * (
        form == "given"
    )
    cluster = site.run(f"shop:{interface}", "--access-logfile=access.log", *given, workers=1)
    cluster.request("/healthz")
    cluster.request("/a%0Ab?token=secret", None, BROWSER)
    (line,) = until(lambda: (site.path / "access.log").read_text().splitlines())
    if given:
        assert line == "GET /a\\nb token=x 5 /cart 3"
    else:
        assert " 127.0.0.1 GET /a%0Ab?token=x 200 " in line
        assert line.endswith('ms 5B "/cart" "a \\"b\\""')
    cluster.wait_for_log("g1] mark\n")
    assert (
        '\n{"as": "written"}\n' if interface == "wsgi" else "] through uvicorn's"
    ) in cluster.log


def test_json_has_the_parts_and_sigusr1_reopens_the_apps_files(site, interface):
    site.write("shop.py", SHOP)
    cluster = site.run(f"shop:{interface}", "--access-log", "--log-format=json", workers=1)
    (site.path / "shop.log").rename(site.path / "shop.log.1")
    cluster.signal(signal.SIGUSR1)
    until((site.path / "shop.log").exists)
    cluster.request("/", None, BROWSER)
    cluster.wait_for_log("user_agent")
    record = json.loads(cluster.log.splitlines()[-1])
    assert (record["size"], record["referrer"], record["user_agent"]) == (5, "/cart", 'a "b"')
    assert (site.path / "shop.log").read_text() == "mark\n"


def test_a_peers_command_has_our_commands_and_warns_of_gunicorns_upgrade(site):
    site.deploy(1, "def status(path): return 200 if path != '/fails' else 1 / 0")
    site.write("rollcluster.toml", "log_index = 'logs.db'")
    cluster = site.launch(COMMAND, "gunicorn", "probe:wsgi", "-b", "127.0.0.1:0", "--pause=0")
    cluster.request("/fails")
    assert until(lambda: site.cli("logs", "ZeroDivisionError").stdout)
    cluster.assert_logged("ZeroDivisionError", times=1)
    cluster.eval("cache_sync.save('a', 1)")
    assert cluster.try_restart()["state"] == "complete"
    assert cluster.eval("cache_sync.get('a'), os.environ['SERVER_SOFTWARE'][:9]") == [
        1,
        "gunicorn/",
    ]

    site.deploy(2)
    cluster.signal(signal.SIGUSR2)
    until(lambda: cluster.get()["version"] == 2)
    cluster.signal(signal.SIGWINCH)
    cluster.wait_for_log("there is no second master")
