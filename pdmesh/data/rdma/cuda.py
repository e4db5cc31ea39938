"""The few calls of the CUDA driver that GPUDirect needs and torch does not offer."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import torch

from pdmesh.data.memory import Region
from pdmesh.errors import Unavailable

HANDLE_TYPE_DMA_BUF_FD = 1
ATTRIBUTE_FLUSH_WRITES_OPTIONS = 117
ATTRIBUTE_WRITES_ORDERING = 118
FLUSH_OPTION_HOST = 1
FLUSH_TARGET_CURRENT_CONTEXT = 0
SCOPE_OWNER = 100  # a NIC's writes, as the GPU that owns the memory sees them


class CudaDriver:
    """A ctypes binding of libcuda. Every failure is Unavailable."""

    def __init__(self, library: str = "libcuda.so.1") -> None:
        try:
            # These calls are short, and beside a busy thread each would wait 5 ms to get the GIL back.
            self._library = ctypes.PyDLL(library)
        except OSError as error:
            raise Unavailable(f"the CUDA driver does not load ({error})") from None
        self._call("cuInit", 0)

    def bus_id(self, ordinal: int) -> str:
        """The GPU's name under /sys/bus/pci/devices."""
        text = ctypes.create_string_buffer(32)
        self._call("cuDeviceGetPCIBusId", text, len(text), self._device(ordinal))
        return text.value.decode().lower()

    def export(self, region: Region) -> tuple[int, int]:
        """A dma-buf of the pages under `region`, for the caller to close, and the region's offset in it."""
        offset = region.address % mmap.PAGESIZE
        length = offset + region.length
        length += -length % mmap.PAGESIZE  # up to whole pages
        fd = c_int(-1)
        with self._primary_context(region.device.index):
            pages = c_uint64(region.address - offset), c_size_t(length)
            self._call(
                "cuMemGetHandleForAddressRange", byref(fd), *pages, HANDLE_TYPE_DMA_BUF_FD, c_uint64(0)
            )
        return fd.value, offset

    def needs_flush(self, ordinal: int) -> bool:
        """Whether the GPU leaves a NIC's writes unordered with its own work, and the host can flush them."""
        ordering, options = c_int(), c_int()
        self._call("cuDeviceGetAttribute", byref(ordering), ATTRIBUTE_WRITES_ORDERING, self._device(ordinal))
        self._call(
            "cuDeviceGetAttribute", byref(options), ATTRIBUTE_FLUSH_WRITES_OPTIONS, self._device(ordinal)
        )
        return ordering.value < SCOPE_OWNER and bool(options.value & FLUSH_OPTION_HOST)

    def flush(self, ordinal: int) -> None:
        """Block until the GPU sees all that NICs have written to it."""
        with self._primary_context(ordinal):
            self._call("cuFlushGPUDirectRDMAWrites", FLUSH_TARGET_CURRENT_CONTEXT, SCOPE_OWNER)

    def _device(self, ordinal: int) -> c_int:
        device = c_int()
        self._call("cuDeviceGet", byref(device), ordinal)
        return device

    @contextlib.contextmanager
    def _primary_context(self, ordinal: int) -> Iterator[None]:
        """Make current the context that owns torch's memory, which this thread may never have used."""
        device = self._device(ordinal)
        context = c_void_p()
        with contextlib.ExitStack() as undo:
            self._call("cuDevicePrimaryCtxRetain", byref(context), device)
            undo.callback(self._call, "cuDevicePrimaryCtxRelease_v2", device)
            self._call("cuCtxPushCurrent_v2", context)
            undo.callback(self._call, "cuCtxPopCurrent_v2", byref(context))
            yield

    def _call(self, name: str, *arguments: object) -> None:
        if not hasattr(self._library, name):
            raise Unavailable(f"the CUDA driver is too old to have {name}")
        status = getattr(self._library, name)(*arguments)
        if status:
            text = c_char_p()
            self._library.cuGetErrorName(status, byref(text))
            raise Unavailable(f"{name} failed with {text.value.decode() if text.value else status}")


def write_flusher(device: torch.device) -> Callable[[], None] | None:
    """What to call once a NIC has written to this GPU, or None if it needs nothing, as an H100 does not."""
    driver = CudaDriver()
    return functools.partial(driver.flush, device.index) if driver.needs_flush(device.index) else None
