"""A thread for work that may never return, such as a read from a hung mount."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

MAX_JOBS = 4096


class Lane:
    """Jobs run in order. Unlike an executor's, its queue is bounded and its thread cannot hold up an exit."""

    def __init__(self, name: str, patience: float = math.inf) -> None:
        self._patience = patience
        self._began = math.inf  # when the running job did
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name=f"pdmesh-{name}", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], object]) -> bool:
        """False if the job will never run, as when the running one has outlasted the lane's patience."""
        stuck = time.monotonic() - self._began > self._patience
        with self._lock:
            if accepted := not self._closed and not stuck and self._jobs.qsize() < MAX_JOBS:
                self._jobs.put(job)
            return accepted

    def close(self, seconds: float) -> None:
        """Wait so long for the jobs that it has accepted."""
        with self._lock:
            self._closed = True
            self._jobs.put(None)
        self._thread.join(max(0, seconds))

    def _run(self) -> None:
        while job := self._jobs.get():
            self._began = time.monotonic()
            try:
                job()
            except Exception:
                log.exception("a job of %s failed", self._thread.name)
            self._began = math.inf
