"""The dashboard's files. They are read now, so that an upgrade cannot bring a newer page."""

from pathlib import Path

from rollcluster.control.http import Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; "
        "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    ),
}

FILES = {
    "/" if file.name == "index.html" else f"/dashboard/{file.name}": Response(
        file.read_bytes(), 200, f"{_MEDIA_TYPES[file.suffix]}; charset=utf-8", _HEADERS
    )
    for file in Path(__file__).parent.iterdir()
    if file.suffix in _MEDIA_TYPES
}
