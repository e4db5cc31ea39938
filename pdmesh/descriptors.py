"""The watch on a daemon's file descriptors. Without it, libuv and ZeroMQ turn peers away in silence."""

import asyncio
import logging
import os
import resource

log = logging.getLogger(__name__)

RESERVE = 16  # kept from HTTP clients, so that the daemon can still reach its peers
POLL_SECONDS = 0.25


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class DescriptorWatch:
    """The counts of a daemon's shortages of descriptors, each kind of which it also logs."""

    def __init__(self) -> None:
        self.refused = 0  # HTTP connections
        self._exhausted_polls = 0

    @property
    def limit(self) -> int:
        return descriptor_limit()

    @property
    def exhausted_seconds(self) -> float:
        """For how long none was free."""
        return self._exhausted_polls * POLL_SECONDS

    @property
    def shortage(self) -> str:
        return f"the daemon is out of file descriptors: its limit is {self.limit} (ulimit -n)"

    def admit(self) -> bool:
        """Whether a new HTTP connection may stay."""
        if self._has_free(RESERVE):
            return True
        self.refused += 1
        if self.refused.bit_count() == 1:  # so that no client can flood the log
            log.warning("%s, so it refused an HTTP connection (%d so far)", self.shortage, self.refused)
        return False

    async def poll(self) -> None:
        """Notice when even the reserve is gone. ZeroMQ then leaves new peers waiting, and says nothing."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if not self._has_free(0):
                self._exhausted_polls += 1
                if self._exhausted_polls.bit_count() == 1:
                    log.error("%s, so its control and data ports accept no peer", self.shortage)

    def _has_free(self, reserve: int) -> bool:
        try:
            lowest_free = os.open(os.devnull, os.O_RDONLY)
        except OSError:
            return False
        os.close(lowest_free)
        return lowest_free + reserve < self.limit or self.limit == resource.RLIM_INFINITY
