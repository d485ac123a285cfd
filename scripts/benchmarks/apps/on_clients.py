"""What the section `clients` asks for: large bodies in each usual form."""

from pathlib import Path

from flask import Flask, request, send_file

MB = 10**6
PIECE = b"x" * 62_500
HUGE = PIECE * 1600

wsgi = Flask(__name__)


@wsgi.get("/")
def page():
    return "Hello, world"


@wsgi.get("/report")
def report():
    return b"x" * (5 * MB)


@wsgi.get("/bytes")
def whole():
    return HUGE


@wsgi.get("/stream")
def stream():
    return (PIECE for _ in range(1600)), {"Content-Length": str(len(HUGE))}


@wsgi.get("/file")
def file():
    return send_file(Path("huge").resolve())


@wsgi.post("/whole")
def read_whole():
    return str(len(request.get_data()))


@wsgi.post("/pieces")
def read_pieces():
    return str(sum(map(len, iter(lambda: request.stream.read(65536), b""))))


@wsgi.post("/form")
def read_form():
    return str(request.files["file"].seek(0, 2))
