"""Takes as many milliseconds as its path says: /wait/200, or /burn/200 on the CPU."""

import time


def wsgi(environ, start_response):
    kind, _, milliseconds = environ["PATH_INFO"][1:].partition("/")
    if kind == "wait":
        time.sleep(int(milliseconds) / 1000)
    elif kind == "burn":
        end = time.monotonic() + int(milliseconds) / 1000
        while time.monotonic() < end:
            pass
    start_response("200 OK", [("Content-Length", "4")])
    return [b"done"]
