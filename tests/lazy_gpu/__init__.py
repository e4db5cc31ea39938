"""An adversarial GPU, for a machine that has none. It checks order, and is no evidence about hardware.

Under the `gpu` fixture, or `with LazyGpu() as gpu`, torch has two CUDA devices, and `gpu.device` is the
second. Its memory is the host's, so addresses are real. But:

- Work that is queued runs only when something waits for it, and only as far as that wait reaches.
- Until then its output is poisoned, as is memory that nothing has written.
- A thread starts out on GPU 0, except the one that entered. Any call from there fails, and fails the test.

It does not model the reuse of freed device memory, so it cannot miss a `record_stream`.
"""

from tests.lazy_gpu.gpu import LazyGpu

__all__ = ["LazyGpu"]
