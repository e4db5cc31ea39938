"""A real GPU behind the interface of the lazy one, slowed so that a missing or needless wait shows."""

import contextlib
import gc
import os
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from tests.gpu.parts import REHEARSAL
from tests.lazy_gpu import LazyGpu

# A GPU's clock runs at 1 to 3 GHz.
WRITE_CYCLES = 10_000_000
PROBE_CYCLES = 3_000_000_000
WRITES = (torch.Tensor.copy_, torch.Tensor.fill_, torch.Tensor.zero_)

_named = os.environ.get("TEST_GPU")
REAL_GPU = None if _named == REHEARSAL else _named


@contextlib.contextmanager
def gpu_under_test(busy=False):
    """The GPU that TEST_GPU names, or the lazy one. A rehearsal has `RealGpu` drive the lazy one."""
    with contextlib.ExitStack() as stack:
        gpu = None if REAL_GPU else stack.enter_context(LazyGpu())
        if _named == REHEARSAL:
            stack.enter_context(mock.patch.object(torch.cuda, "_sleep", side_effect=lambda _: gpu.probe()))
        yield stack.enter_context(RealGpu(REAL_GPU or gpu.device, busy)) if _named else gpu


class RealGpu:
    """A context in which the calling thread is on `device`.

    If `busy`, that thread's writes to the GPU each wait some milliseconds, and a probe holds its stream for
    a second or more. CUDA may wait for the whole device when it first loads a kernel, which would look like
    a needless wait of pdmesh's. So a test first runs on an idle GPU, whose probes are never set.
    """

    def __init__(self, device, busy):
        self.device = torch.empty(0, device=device).device
        self._busy = busy
        self._writes = _SlowWrites() if busy else contextlib.nullcontext()

    def __enter__(self):
        torch.cuda.set_device(self.device)
        if REAL_GPU:
            gc.collect()  # unpinning an earlier test's memory waits for the whole device
        self._writes.__enter__()
        return self

    def __exit__(self, *exc_info):
        self._writes.__exit__(*exc_info)
        self.finish()

    def probe(self):
        if not self._busy:
            return SimpleNamespace(is_set=lambda: False)
        torch.cuda._sleep(PROBE_CYCLES)
        ended = torch.cuda.Event()
        ended.record()
        return SimpleNamespace(is_set=ended.query)

    def finish(self):
        torch.cuda.synchronize(self.device)


class _SlowWrites(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in WRITES and args[0].is_cuda:
            torch.cuda._sleep(WRITE_CYCLES)
        return func(*args, **kwargs or {})
