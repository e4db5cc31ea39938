"""The copy engine: one worker thread, with a stream of its own when the pool is on CUDA."""

from collections.abc import Callable
from concurrent.futures import Future

import torch

from pdmesh.threads import Executor

Fence = torch.cuda.Event | None


def fence(device: torch.device) -> Fence:
    """Record an event behind the kernels queued on the calling thread's stream. None on a CPU.

    Call it on the thread that uses the pool. On any other, such as the event loop's, the event would follow
    whatever happens to be on the default stream.
    """
    return _record_event(torch.cuda.current_stream(device)) if device.type == "cuda" else None


class Copier:
    """A thread for a pool's copies, with its own stream on CUDA. Jobs run one at a time, in order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._executor = Executor("copy")

    def submit(
        self,
        job: Callable[[], object],
        *,
        after_kernels: bool = True,
        on_fault: Callable[[RuntimeError], None] | None = None,
    ) -> Future[None]:
        """Run `job`; with `after_kernels`, only once those that the calling thread has queued have ended.

        The future ends when the job's own copies have. A device's fault goes to `on_fault`, if given.
        """
        after = fence(self._device) if after_kernels else None

        def run() -> None:
            try:
                if after:
                    after.synchronize()  # on the host, since a job may tell a NIC that the pages are there
                self._on_stream(job)
            except RuntimeError as error:
                if not on_fault:
                    raise
                on_fault(error)

        return self._executor.submit(run)

    def _on_stream(self, job: Callable[[], object]) -> None:
        if not self._stream:
            job()
            return
        with torch.cuda.stream(self._stream):
            try:
                job()
            finally:
                self.synchronize()

    def synchronize(self) -> None:
        """From within a job: wait for all that it has queued."""
        if self._stream:
            _record_event(self._stream).synchronize()

    def close(self) -> None:
        """Blocks until every job has ended."""
        self._executor.close()


def _record_event(stream: torch.cuda.Stream) -> torch.cuda.Event:
    """Record an event behind all that is queued on `stream`. Its waiter sleeps instead of spinning."""
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return event
