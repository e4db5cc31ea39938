"""The lazy GPU as a whole: it takes the place of `torch.cuda`, on every thread that starts meanwhile."""

import contextlib
import functools
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn.attention.bias import CausalBias

from tests.lazy_gpu.streams import DEVICE, Driver, LazyEvent, LazyGraph, LazyStream, on_the_host
from tests.lazy_gpu.tensors import Deferral, Placement

MEMORY_BYTES = 256 << 20


class LazyGpu:
    """A context in which torch has the lazy GPU. Leaving it fails if any thread has misused that."""

    device = DEVICE

    def __init__(self):
        self.driver = Driver()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for owner, stand_ins in self._stand_ins().items():
                stack.enter_context(mock.patch.multiple(owner, **stand_ins))
            stack.enter_context(self._modes())
            self._exit = stack.pop_all()
        self.driver.set_device(DEVICE)
        return self

    def __exit__(self, *exc_info):
        for finalizer in list(weakref.finalize._registry):  # pinned memory may outlive the device
            _, callback, *_ = finalizer.peek() or (None, None)
            if getattr(callback, "__module__", "") == "pdmesh.data.device":
                finalizer.detach()
        self._exit.close()
        assert not self.driver.faults, "\n".join(sorted(set(self.driver.faults)))

    def launch(self, kernel):
        """Queue a function on the calling thread's stream. It sees the GPU's tensors as the host's."""
        self.driver.launch(kernel)

    def probe(self):
        """Queue a kernel that does nothing. Returns a `threading.Event`, which is set once it has run."""
        ran = threading.Event()
        self.launch(ran.set)
        return ran

    def finish(self):
        """Run all that is queued, on every stream."""
        self.driver.synchronize()

    @contextlib.contextmanager
    def _modes(self):
        with Placement(self.driver), Deferral(self.driver):
            yield

    def _stand_ins(self):
        driver, start = self.driver, threading.Thread.start

        def start_with_modes(thread):
            thread.run = self._modes()(thread.run)
            start(thread)

        def register(address, length, flags):
            driver.check_thread("cudaHostRegister")
            driver.pinned[address] = length
            return 0

        def unregister(address):
            driver.check_thread("cudaHostUnregister")
            del driver.pinned[address]
            return 0

        def check_error(code):
            if code:
                raise RuntimeError(f"CUDA error {code}")

        runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
        both = {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "current_stream": lambda device=None: driver.current_stream(device),
            "set_stream": driver.set_stream,
            "synchronize": driver.synchronize,
        }
        return {
            # No mode can make a subclass of Tensor.
            CausalBias: {"__new__": staticmethod(on_the_host()(torch.Tensor.__new__))},
            threading.Thread: {"start": start_with_modes},
            torch: {"Stream": _bound(LazyStream, driver)},
            torch.accelerator: both
            | {"set_device_index": driver.set_device, "device_index": driver.device_index},
            torch.cuda: both
            | {
                "set_device": driver.set_device,
                "current_device": lambda: driver.thread.index,
                "is_current_stream_capturing": lambda: driver.thread.captured is not None,
                "stream": driver.stream,
                "Stream": _bound(LazyStream, driver),
                "Event": _bound(LazyEvent, driver),
                "CUDAGraph": _bound(LazyGraph, driver),
                "graph": driver.capture,
                "graph_pool_handle": object,
                "cudart": lambda: runtime,
                "check_error": check_error,
                "get_device_name": lambda device=None: "a lazy GPU",
                "get_device_capability": lambda device=None: (9, 0),
                "mem_get_info": lambda device=None: (MEMORY_BYTES, MEMORY_BYTES),
            },
        }


def _bound(base, driver):
    """A class, and not a partial: a library that is imported meanwhile may name it in an annotation."""
    return type(base.__name__, (base,), {"__init__": functools.partialmethod(base.__init__, driver)})
