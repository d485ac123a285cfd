"""Each request to /wait asks a mock backend, which answers after a second."""

import os
import socket


def wsgi(environ, start_response):
    if environ["PATH_INFO"] == "/wait":
        with socket.create_connection(("127.0.0.1", int(os.environ["BACKEND"]))) as backend:
            backend.recv(1)
    start_response("200 OK", [("Content-Length", "4")])
    return [b"done"]
