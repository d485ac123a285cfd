import socket
import ssl as tls
from urllib.parse import urlsplit

from websockets.sync.client import connect


def connect_websocket(url, ssl=None):
    """With a socket of its own, no version of the client looks for a proxy."""
    if ssl:
        # The client reads on one thread and writes on another, which now and then stalls while
        # the session tickets of TLS 1.3 arrive.
        ssl = tls.create_default_context(cadata=b"".join(ssl.get_ca_certs(binary_form=True)))
        ssl.maximum_version = tls.TLSVersion.TLSv1_2
    address = urlsplit(url)
    return connect(url, sock=socket.create_connection((address.hostname, address.port)), ssl=ssl)
