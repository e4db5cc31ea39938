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
        """Run `job` after the kernels that the calling thread has queued. The future ends with its copies."""
        written = torch.cuda.current_stream(self._device).record_event() if self._stream else None

        def run() -> None:
            if self._stream is None or written is None:
                job()
                return
            with torch.cuda.stream(self._stream):
                self._stream.wait_event(written)
                try:
                    job()
                finally:
                    self.settle()

        return self._thread.submit(run)

    def settle(self) -> None:
        """From within a job: wait for the event that follows all it has queued."""
        if self._stream:
            copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            copied.record(self._stream)
            copied.synchronize()

    def close(self) -> None:
        """Blocks until every job has ended."""
        self._thread.shutdown()
