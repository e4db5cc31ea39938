"""The one module that touches a GPU's streams, events, graphs and pinned memory, or a thread's device.

On a CPU each function does nothing. A thread starts out on GPU 0, and a call from there, even on another
GPU's event, costs GPU 0 a context of some 500 MiB. So pdmesh's own threads begin with `use_device` or
`use_new_stream`, and one that is borrowed, such as an event loop's, works inside `on_device`.
"""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Literal, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from pdmesh.errors import ConfigError, InvalidRequest
from pdmesh.threads import in_thread

_HOST_REGISTER_PORTABLE = 1  # pinned for every GPU, not only for the current one
# torch hands out 32 streams of each priority in turn, and a model's have priority 0. So a copy's stream is
# never one that a model runs or is captured on, and on a busy GPU its short kernels go first.
_COPY_PRIORITY = -1


@runtime_checkable
class DeviceEvent(Protocol):
    """A point in a stream's work: a recorded `torch.Event` or `torch.cuda.Event`."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


After = DeviceEvent | Literal["stream"] | None  # "stream" is all that the calling thread has queued so far


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def choose_device(name: str, setting: str) -> torch.device:
    """The device that a user has named in `setting`, or ConfigError if it is not there."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, number = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or (colon and not number.isdecimal()):
        raise ConfigError(f"{setting} {name!r} is not auto, cpu, cuda or cuda:N")
    if kind == "cpu":
        return torch.device("cpu")
    index = int(number or 0)
    count = torch.cuda.device_count()
    if index >= count:
        raise ConfigError(f"{setting} is {name!r}, but torch {torch.__version__} sees {count} CUDA devices")
    return torch.device("cuda", index)


def use_device(device: torch.device) -> None:
    """Make `device` the calling thread's for good."""
    if is_gpu(device):
        torch.accelerator.set_device_index(device.index)


def use_new_stream(device: torch.device) -> None:
    """As `use_device`, and give the thread a stream for copies, which wait for no model's work."""
    if is_gpu(device):
        torch.accelerator.set_stream(torch.Stream(device, priority=_COPY_PRIORITY))


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Make `device` the calling thread's inside the block. Going back opens no context on the former one."""
    with torch.accelerator.device_index(device.index if is_gpu(device) else None):
        yield


def record_event(device: torch.device) -> DeviceEvent | None:
    """An event behind all that the calling thread's stream has queued on `device`."""
    if not is_gpu(device):
        return None
    # The generic torch.Event ignores `blocking`, so whoever waited for it would spin on a core.
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    with on_device(device):
        event.record(torch.cuda.current_stream(device))
    return event


def check_after(after: object, device: torch.device) -> None:
    """Refuse a caller's `after`, for a pool on `device`, unless it can be followed."""
    if after is None or (isinstance(after, str) and after == "stream"):
        return
    if not isinstance(after, DeviceEvent) or isinstance(after, torch.Stream):
        raise InvalidRequest(f'after must be a torch event, None or "stream", not {after!r}')
    if not is_gpu(device):
        raise InvalidRequest(f"after is an event, but the pool is on {device}: wait for the event first")


def event_for(after: After, device: torch.device) -> DeviceEvent | None:
    """The event that `after` stands for. Call it on the caller's thread, whose stream "stream" means."""
    return record_event(device) if isinstance(after, str) else after


def has_passed(event: DeviceEvent | None, device: torch.device) -> bool:
    """Whether the work before `event` has ended. This and the waits raise RuntimeError if the GPU failed."""
    if event is None:
        return True
    with on_device(device):
        return event.query()


def wait_event(event: DeviceEvent | None, device: torch.device) -> None:
    """Block until the work before `event` has ended."""
    if event is not None:
        with on_device(device):
            event.synchronize()


async def await_event(event: DeviceEvent | None, device: torch.device) -> None:
    """`wait_event`, for an event loop. A cancelled caller still waits."""
    if not has_passed(event, device):
        await in_thread(lambda: wait_event(event, device))


def synchronize(device: torch.device) -> None:
    """Block until all that the calling thread's stream has queued on `device` has ended."""
    wait_event(record_event(device), device)


def pin(memory: NDArray[np.uint8], device: torch.device) -> None:
    """Pin host memory for copies to and from `device`, until the array, a view of some buffer, is freed.

    Unlike torch's allocator, this does not round the size up to a power of two.
    """
    if not is_gpu(device):
        return
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    address = memory.ctypes.data

    def unpin(buffer: object) -> None:  # it is given the buffer so that this outlives the pinning
        with on_device(device):
            runtime.cudaHostUnregister(address)

    with on_device(device):
        torch.cuda.check_error(runtime.cudaHostRegister(address, memory.nbytes, _HOST_REGISTER_PORTABLE))
    weakref.finalize(memory, unpin, memory.base).atexit = False


def pinned_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A small host tensor for copies to and from `device`. torch keeps it until those queued have ended."""
    with on_device(device):
        return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=is_gpu(device))


class GraphPool:
    """CUDA graphs that share their scratch memory, and so must be replayed one at a time."""

    # A capture begins by waiting for the whole device, which would break another engine's in this process.
    _one_capture = threading.Lock()

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._scratch = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Run `work` once and capture it. Returns what queues it again. The thread must be on the device."""
        synchronize(self._device)  # its inputs may still be on their way
        with torch.cuda.stream(self._stream):
            work()  # libraries set themselves up on first use, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        # This first waits for the device. Other threads go on using it during the capture, to move KV.
        with (
            self._one_capture,
            _without_collections(),
            torch.cuda.graph(graph, self._scratch, self._stream, capture_error_mode="thread_local"),
        ):
            work()
        return graph.replay


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Garbage may hold an earlier engine's graphs or pinned memory, and freeing either breaks a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
