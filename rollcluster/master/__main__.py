"""What `start` executes, to become the master without the app's memory."""

import socket
import sys

import msgspec

from rollcluster.master.main import run
from rollcluster.wire.messages import Launch

description, template_pid, channel = map(int, sys.argv[1:])
with open(description, "rb") as file:
    file.seek(0)
    launch = msgspec.msgpack.decode(file.read(), type=Launch)
run(launch, (template_pid, socket.socket(fileno=channel)))
