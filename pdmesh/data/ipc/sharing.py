"""GPU memory shared between processes, by the calls that torch.multiprocessing makes for CUDA tensors.

Call these on a thread that is on the pool's GPU, with a stream of its own: torch waits for the current one.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from pdmesh.data.device import is_gpu
from pdmesh.errors import Unavailable

# torch counts a storage's readers in a file that the owner names and each reader writes. A reader that is
# killed would keep the pool allocated for ever, so none is counted. torch ignores a file that is missing.
NO_COUNTER = b"/pdmesh-no-counter"


@dataclass(frozen=True)
class SharedAllocation:
    """One block of torch's allocator, and the handle by which another process maps it."""

    address: int  # in the owner
    nbytes: int
    handle: bytes  # of the driver's allocation, which may hold other blocks too
    offset: int  # of this block in that


def gpu_name(device: torch.device) -> str:
    """The GPU's name in every process. Its number depends on CUDA_VISIBLE_DEVICES."""
    if not is_gpu(device):
        raise Unavailable("the pool is not on a GPU")
    with _failing_as(f"cannot identify {device}"):
        return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def export(addresses: Iterable[int], device: torch.device) -> tuple[SharedAllocation, ...]:
    """Share the allocations that hold these addresses. The handles are good until those are freed."""
    with _failing_as("torch cannot share the memory"):
        allocated = [
            range(block["address"], block["address"] + block["size"])
            for segment in torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        ]
        holders = {next((block for block in allocated if address in block), None) for address in addresses}
        if None in holders:
            raise Unavailable("the memory is not from torch's allocator")
        shared = tuple(_export(block, device) for block in allocated if block in holders)
        torch.cuda.ipc_collect()  # type: ignore[no-untyped-call]  # removes the file of counters
    return shared


def _export(block: range, device: torch.device) -> SharedAllocation:
    # Sharing replaces a storage's deleter, so it is done to a second storage, and not to the engine's.
    storage = _storage_at(block.start, len(block), device)
    _, handle, _, offset, counter, slot, _, _ = storage._share_cuda_()  # type: ignore[no-untyped-call]
    torch.UntypedStorage._release_ipc_counter_cuda(counter, slot)
    return SharedAllocation(block.start, len(block), handle, offset)


def map_allocation(shared: SharedAllocation, device: torch.device) -> torch.UntypedStorage:
    """Map another process's allocation for kernels on `device`, until the result is freed.

    It is opened on our GPU, whichever holds it, so the owner's GPU needs no context here, nor a number.
    The driver turns on peer access, or refuses. No event is followed: leases say what has been written.
    """
    # A mapping serves one GPU, but torch reuses mappings by handle alone. It ignores bytes after a handle.
    handle = shared.handle + str(device).encode()
    with _failing_as("cannot map the peer's GPU memory"):
        return torch.UntypedStorage._new_shared_cuda(
            device.index, handle, shared.nbytes, shared.offset, NO_COUNTER, 0, b"", False
        )


def tensor_at(address: int, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A dense tensor that owns no memory. It may span gaps, so long as no index leads into one."""
    rows, width = shape
    storage = _storage_at(address, rows * width * dtype.itemsize, device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, (width, 1))


def _storage_at(address: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
    """Unlike the CUDA array interface, this takes our word for the device, as a peer's memory needs."""
    storage: torch.UntypedStorage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[assignment]
    return storage


@contextlib.contextmanager
def _failing_as(what: str) -> Iterator[None]:
    """torch asserts on no CUDA, and a change to its private calls could give any of the last four."""
    try:
        yield
    except (RuntimeError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unavailable(f"{what}: {first_line(error)}") from None


def first_line(error: Exception) -> str:
    """torch follows a CUDA error with several lines on how to debug kernels."""
    return str(error).partition("\n")[0] or type(error).__name__
