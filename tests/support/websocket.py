import socket
from urllib.parse import urlsplit

from websockets.sync.client import connect


def connect_websocket(url, **options):
    """With a socket of its own, no version of the client looks for a proxy."""
    address = urlsplit(url)
    return connect(url, sock=socket.create_connection((address.hostname, address.port)), **options)
