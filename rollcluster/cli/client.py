"""Talks to a running cluster's control socket."""

import json
import os
import socket
import time
from argparse import ArgumentParser, Namespace
from typing import Any

from rollcluster.common import discovery
from rollcluster.errors import NotRunning, RollclusterError
from rollcluster.logs.line import printable

Json = dict[str, Any]

TIMEOUT = 30


def add_address(parser: ArgumentParser, *, reports: bool = False) -> None:
    parser.add_argument("-n", "--name", help="the cluster; else the one started in this directory")
    parser.add_argument("--control-socket", metavar="PATH", help="the cluster's control socket")
    if reports:
        parser.add_argument("--json", action="store_true", help="print JSON")


class Client:
    def __init__(self, options: Namespace) -> None:
        name, path = options.name, options.control_socket
        if not name and not path:
            name = os.environ.get("ROLLCLUSTER_NAME")
            path = os.environ.get("ROLLCLUSTER_CONTROL_SOCKET")
        self._pid = None
        if not path:
            record = discovery.find(name)
            path, self._pid = record["socket"], record["pid"]
        self.path: str = path

    def get(self, target: str, timeout: float = TIMEOUT) -> Any:
        return self._request("GET", target, None, timeout)

    def post(self, target: str, body: object = None, timeout: float = TIMEOUT) -> Any:
        return self._request("POST", target, body, timeout)

    def _request(self, method: str, target: str, body: object, timeout: float) -> Any:
        # HTTP/1.0, so the answer is simply all that comes; http.client takes 25 ms to import.
        content = json.dumps(body)
        request = f"{method} {target} HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n{content}"
        with socket.socket(socket.AF_UNIX) as sock, sock.makefile("rb") as stream:
            sock.settimeout(timeout)
            self._connect(sock)
            try:
                sock.sendall(request.encode())
                head, _, payload = stream.read().partition(b"\r\n\r\n")
                status, answer = int(head.split()[1]), json.loads(payload)
            except TimeoutError:
                raise NotRunning(
                    f"the master did not answer in {timeout:g}s; see whether it is frozen"
                ) from None
            except (OSError, IndexError, ValueError):
                raise NotRunning("the master did not answer; see its log") from None
        if status >= 400 and "error" in answer:
            lines = answer["error"], answer.get("traceback", "")
            raise RollclusterError(printable("\n".join(lines).strip()))
        return answer

    def _connect(self, sock: socket.socket) -> None:
        if self._pid and not os.path.exists(self.path):
            # A cleaner of /tmp has removed it, or a restart has changed the cluster's name.
            time.sleep(discovery.RESTORE_WAIT)
            sockets = {record["pid"]: record["socket"] for record in discovery.running()}
            self.path = sockets.get(self._pid, self.path)
        try:
            sock.connect(self.path)
        except OSError as error:
            remedy = "check the path, and that you are in its control_group"
            raise NotRunning(f"cannot reach {self.path}: {error.strerror}; {remedy}") from None
