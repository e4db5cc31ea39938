"""The few calls of the CUDA driver that GPUDirect needs and torch does not offer."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from pdmesh.data.memory import Region
from pdmesh.errors import Unavailable

HANDLE_TYPE_DMA_BUF_FD = 1


class CudaDriver:
    """A ctypes binding of libcuda. Every failure is Unavailable."""

    def __init__(self, library: str = "libcuda.so.1") -> None:
        try:
            self._library = ctypes.CDLL(library)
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
