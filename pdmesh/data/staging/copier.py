"""The copy engine: one worker thread, with a stream of its own when the pool is on CUDA."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch


class Copier:
    """Jobs run one at a time, in the order given."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="pdmesh-copy")

    def submit(self, job: Callable[[], object]) -> Future[None]:
        """Run `job` once the kernels that the calling thread has queued have ended.

        The future ends when the job's own copies have.
        """
        written = _event(torch.cuda.current_stream(self._device)) if self._stream else None

        def run() -> None:
            if written is None:
                job()
                return
            written.synchronize()  # on the host, since a job may tell a NIC that the pages are there
            with torch.cuda.stream(self._stream):
                try:
                    job()
                finally:
                    self.settle()

        return self._thread.submit(run)

    def settle(self) -> None:
        """From within a job: wait for all that it has queued."""
        if self._stream:
            _event(self._stream).synchronize()

    def close(self) -> None:
        """Blocks until every job has ended."""
        self._thread.shutdown()


def _event(stream: torch.cuda.Stream) -> torch.cuda.Event:
    """One that follows all that is queued on `stream`, and whose waiter sleeps instead of spinning."""
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return event
