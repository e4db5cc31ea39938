"""A thread that spins in Python, which is the worst that an engine's thread can do to a transfer."""

import threading
import time
from typing import Self

ALONE_SECONDS = 0.15


class BusyThread:
    """Inside `with`, it counts as fast as it can. Entering takes its rate with nothing beside it."""

    def __enter__(self) -> Self:
        self._count = 0
        self._spinning = True
        self._thread = threading.Thread(target=self._spin)
        self._thread.start()
        count, began = self._count, time.perf_counter()
        time.sleep(ALONE_SECONDS)
        self._rate = (self._count - count) / (time.perf_counter() - began)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._spinning = False
        self._thread.join()

    def lost_seconds(self) -> float:
        """A clock that runs as far as the thread falls behind its own rate. Only differences have meaning."""
        return time.perf_counter() - self._count / self._rate

    def _spin(self) -> None:
        while self._spinning:
            self._count += 1
