"""The GPU that the tests of ipc run on: the one that TEST_GPU names, or else a stand-in.

The stand-in is the lazy GPU, with its allocations in files that another process can map. It takes the place
of the few calls by which torch shares memory, so all of pdmesh's own code runs. It proves nothing of a GPU.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from types import SimpleNamespace
from unittest import mock

import torch

from tests.gpu.real import REAL_GPU, gpu_under_test
from tests.lazy_gpu.streams import DEVICE, on_the_host
from tests.lazy_gpu.tensors import POISON

MFD_CLOEXEC = 1
HANDLE_BYTES = 66  # torch reads so many, and no further
OFFSET = 512  # of a block in its segment


@contextlib.contextmanager
def some_gpu():
    """Yields the device."""
    with gpu_under_test() as gpu, contextlib.nullcontext() if REAL_GPU else SharingDriver().installed():
        yield gpu.device


class SharingDriver:
    """Like CUDA and torch, it shares only whole blocks of its own, and only with other processes."""

    def __init__(self):
        self._blocks = {}  # (size, descriptor), by address
        self._empty = torch.empty
        self._storage_at = torch._C._construct_storage_from_data_pointer

    @contextlib.contextmanager
    def installed(self):
        with (
            mock.patch.object(torch, "empty", self.empty),
            mock.patch.object(torch._C, "_construct_storage_from_data_pointer", self.storage_at),
            mock.patch.multiple(
                torch.cuda,
                get_device_properties=lambda device: SimpleNamespace(uuid=f"of-process-{os.getpid()}"),
                memory_snapshot=self.snapshot,
                ipc_collect=lambda: None,
            ),
            mock.patch.multiple(
                torch.UntypedStorage,
                _share_cuda_=lambda storage: self.share(storage),
                _new_shared_cuda=self.open,
                _release_ipc_counter_cuda=lambda name, slot: None,
            ),
        ):
            yield

    def empty(self, *shape, **options):
        """Plain bytes, which is how pools are allocated, can be shared. Other tensors cannot."""
        nbytes, device = shape[0], torch.device(options.get("device") or "cpu")
        if not (
            device.type == "cuda" and options["dtype"] == torch.uint8 and isinstance(nbytes, int) and nbytes
        ):
            return self._empty(*shape, **options)
        descriptor = ctypes.CDLL(None).memfd_create(b"gpu", MFD_CLOEXEC)  # conda's Python has none in `os`
        os.truncate(descriptor, OFFSET + nbytes)
        segment = mmap.mmap(descriptor, 0)
        with on_the_host():
            block = torch.frombuffer(segment, dtype=torch.uint8, offset=OFFSET).fill_(POISON)
            block.untyped_storage().on_lazy_gpu = True
            self._blocks[block.data_ptr()] = entry = nbytes, descriptor
            weakref.finalize(segment, self._free, block.data_ptr(), entry)
        return block

    def _free(self, address, entry):
        if self._blocks.get(address) is entry:
            del self._blocks[address]
        os.close(entry[1])

    def snapshot(self):
        return [
            {"blocks": [{"address": address, "size": size, "state": "active_allocated"}]}
            for address, (size, _) in self._blocks.copy().items()
        ]

    def storage_at(self, address, device, nbytes):
        storage = self._storage_at(address, torch.device("cpu"), nbytes)
        storage.on_lazy_gpu = True
        return storage

    def share(self, storage):
        if storage.data_ptr() not in self._blocks:
            raise RuntimeError(f"invalid device pointer: {storage.data_ptr():#x}")
        size, descriptor = self._blocks[storage.data_ptr()]
        handle = f"/proc/{os.getpid()}/fd/{descriptor}".ljust(HANDLE_BYTES).encode()
        return DEVICE.index, handle, size, OFFSET, b"/counters", 0, b"event", True

    def open(self, device, handle, nbytes, offset, counters, slot, event, follow_event):
        assert device == torch.cuda.current_device() == DEVICE.index
        path = handle[:HANDLE_BYTES].decode().strip()
        if path.startswith(f"/proc/{os.getpid()}/"):
            raise RuntimeError("CUDA error: invalid device context\nand advice on debugging")
        try:
            with open(path, "r+b") as file:
                segment = mmap.mmap(file.fileno(), 0)
        except OSError:
            raise RuntimeError("CUDA error: invalid argument\nand advice on debugging") from None
        with on_the_host():
            return torch.frombuffer(segment, dtype=torch.uint8, offset=offset, count=nbytes).untyped_storage()
