"""Connections to the master, which any process of the cluster may open when it needs one.

The address is in Linux's abstract namespace, so no cleaner of /tmp can remove it. It has no
permissions either, so each side checks that the other is the same user.
"""

import os
import socket

from rollcluster.common.control_socket import credentials
from rollcluster.errors import NotRunning


def dial(address: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.setblocking(False)  # a full backlog is an error, not a wait with no deadline
        sock.connect("\0" + address)
    except OSError as error:
        sock.close()
        raise NotRunning(f"the cluster's master does not answer: {error.strerror}") from None
    _, uid = credentials(sock)
    if uid != os.geteuid():
        sock.close()
        raise NotRunning("the cluster belongs to another user; run this as that user")
    return sock
