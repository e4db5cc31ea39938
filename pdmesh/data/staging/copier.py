"""The copy engine: one worker thread, with a stream of its own when the pool is on CUDA."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

import torch

from pdmesh.data.device import (
    DeviceEvent,
    has_passed,
    is_gpu,
    synchronize,
    use_new_stream,
    wait_event,
)
from pdmesh.errors import ConfigError
from pdmesh.threads import Executor, shared_future

FENCE_THREADS = 4  # how many CopyQueues can wait for their kernels at once; the others take turns


class Copier:
    """A thread for a pool's copies, with its own stream on CUDA. Jobs run one at a time, in order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._has_stream = False
        self._executor = Executor("copy")
        self._fence_waiters = Executor("fence", FENCE_THREADS)
        self._held_back: set[Future[None]] = set()  # the jobs of its CopyQueues that have had to wait

    def start(self) -> None:
        """Start the threads now, so that no job is refused for want of one."""
        try:
            self._executor.submit(lambda: None)
            if is_gpu(self.device):
                self._fence_waiters.submit(lambda: None)
        except RuntimeError as error:
            raise ConfigError(str(error)) from None

    def submit(self, job: Callable[[], object]) -> Future[None]:
        """Run `job`, whose copies wait for no other stream. The future ends when they have."""
        return self._executor.submit(lambda: self._run(job))

    def _run(self, job: Callable[[], object]) -> None:
        if not self._has_stream:
            use_new_stream(self.device)
            self._has_stream = True
        try:
            job()
        finally:
            synchronize(self.device)

    def flush(self) -> None:
        """Block until every job so far has ended, those of its CopyQueues too."""
        wait(self._held_back.copy())
        self._executor.submit(lambda: None).result()

    def close(self) -> None:
        """Blocks until every job has ended."""
        wait(self._held_back.copy())
        self._fence_waiters.close()
        self._executor.close()


class _HeldJob(NamedTuple):
    after: DeviceEvent | None
    job: Callable[[], object]
    done: Future[None]


class CopyQueue:
    """One lease's jobs on a Copier. They run in order, but wait for their kernels on another thread.

    So the copy thread goes on with other leases meanwhile. A fault of the device goes to `on_fault`. If that
    was in the wait for its kernels, the job still runs, and must do no harm.
    """

    def __init__(self, copier: Copier, on_fault: Callable[[Exception], None]) -> None:
        self._copier = copier
        self._on_fault = on_fault
        self._held: deque[_HeldJob] = deque()  # a fence thread is waiting, or queued, for the first
        self._lock = threading.Lock()

    def submit(self, job: Callable[[], object], *, after: DeviceEvent | None = None) -> Future[None]:
        """Run `job` after the event and this queue's earlier jobs. Raises RuntimeError if it is refused."""
        with self._lock:
            if not self._held:
                if has_passed(after, self._copier.device):  # or it might queue behind others' later events
                    return self.submit_first(job)
                self._copier._fence_waiters.submit(self._pass_first_fence)
            done: Future[None] = shared_future()
            self._held.append(_HeldJob(after, job, done))
            self._copier._held_back.add(done)
            done.add_done_callback(self._copier._held_back.discard)
        return done

    def submit_first(self, job: Callable[[], object]) -> Future[None]:
        """Run `job` ahead of those that wait for their kernels."""
        return self._copier._executor.submit(lambda: self._report_fault(lambda: self._copier._run(job)))

    def _pass_first_fence(self) -> None:
        with self._lock:
            after, job, done = self._held[0]
        # The host waits, not the stream: a job may tell a NIC that the pages are there.
        self._report_fault(lambda: wait_event(after, self._copier.device))
        with self._lock:
            running = self.submit_first(job)
            self._held.popleft()
            if self._held:
                self._copier._fence_waiters.submit(self._pass_first_fence)
        running.add_done_callback(lambda _: done.set_result(None))

    def _report_fault(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:  # nobody reads these jobs' futures
            self._on_fault(error)
