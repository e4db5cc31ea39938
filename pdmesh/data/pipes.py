"""The few large pipes through which a transport's connections splice their pages."""

import fcntl
import logging
import os
import threading
import time
from typing import NamedTuple

log = logging.getLogger(__name__)

PIPE_BYTES = 1 << 20  # the most that a process may ask for without privileges
MAX_PIPES = 8  # all of a user's processes share fs.pipe-user-pages-soft, which is usually 64 of this size
RETRY_SECONDS = 5.0  # after the system has refused one


class Pipe(NamedTuple):
    """The descriptors of a pipe's two ends."""

    out: int
    into: int

    def close(self) -> None:
        os.close(self.out)
        os.close(self.into)


class PipePool:
    """Up to MAX_PIPES pipes of PIPE_BYTES, made as they are needed. Any thread may use it, and none waits."""

    def __init__(self) -> None:
        self._idle: list[Pipe] = []
        self._count = 0  # idle or lent
        self._refusals = 0
        self._retry_at = 0.0
        self._lock = threading.Lock()

    def take(self) -> Pipe | None:
        """An empty pipe, if one can be had. Return it with `give_back` or `discard`."""
        with self._lock:
            if self._idle:
                return self._idle.pop()
            if self._count == MAX_PIPES or time.monotonic() < self._retry_at:
                return None
            try:
                pipe = _large_pipe()
            except OSError as error:
                self._refused(error)
                return None
            self._count += 1
            return pipe

    def give_back(self, empty: Pipe) -> None:
        self._idle.append(empty)

    def discard(self, pipe: Pipe) -> None:
        """Close a pipe that may still hold pages, and make room for another."""
        pipe.close()
        with self._lock:
            self._count -= 1

    def close(self) -> None:
        """Every pipe must have been returned."""
        while self._idle:
            self.discard(self._idle.pop())

    def _refused(self, error: OSError) -> None:
        self._retry_at = time.monotonic() + RETRY_SECONDS
        self._refusals += 1
        if self._refusals.bit_count() == 1:  # so that it cannot flood the log
            too_large = isinstance(error, PermissionError)
            limit = "fs.pipe-user-pages-soft and fs.pipe-max-size" if too_large else "ulimit -n"
            log.warning("cannot make a 1 MiB pipe, so TCP sends by copy: %s (see %s)", error.strerror, limit)


def _large_pipe() -> Pipe:
    """Past its user's limit a new pipe silently holds 8 KiB, which is slower than a copy. So this raises."""
    pipe = Pipe(*os.pipe())
    try:
        fcntl.fcntl(pipe.into, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    except OSError:
        pipe.close()
        raise
    return pipe
