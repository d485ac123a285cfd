"""The request to stop, and the delay that lets a load balancer notice it first."""

import asyncio
import logging
import math
import time

from rollcluster.common.background import wait_until
from rollcluster.master.processes.releases import Releases

log = logging.getLogger("rollcluster")


class Shutdown:
    def __init__(self, releases: Releases) -> None:
        self.requested = asyncio.Event()
        self._releases = releases
        self._delay_ends = 0.0

    @property
    def is_requested(self) -> bool:
        return self.requested.is_set()

    @property
    def delay_left(self) -> float:
        return max(self._delay_ends - time.monotonic(), 0)

    def request(self, *, at_once: bool = False) -> None:
        """Stop after `stop_delay`. Asking again does not put that off."""
        if at_once:
            self._delay_ends = 0
        if not self.is_requested and self._releases.current:
            delay = 0 if at_once else self._releases.settings.stop_delay
            self._delay_ends = time.monotonic() + delay
            log.info("master stopping%s", f" in {delay:g}s; /ready fails now" if delay else "")
        self.requested.set()

    async def wait_out_delay(self) -> None:
        await wait_until(lambda: not self.delay_left, math.inf)
