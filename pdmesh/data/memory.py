"""A pool's bytes: where they lie, and how to copy them to and from plain host buffers."""

import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pdmesh.data.device import is_gpu, on_device, pin, pinned_zeros, synchronize
from pdmesh.data.plan import Blocks, Geometry, HalfGeometry, Shape
from pdmesh.errors import ConfigError
from pdmesh.layout import ITEM_BYTES, PLAIN, KVLayout, head_bytes

HOST = torch.device("cpu")
HUGE_PAGE = 2 << 20
CHECKSUM_BUFFER = 1 << 20  # stays in the processor's cache between the gather and the sum


class Region(NamedTuple):
    """A range of addresses that a transport may have to register."""

    address: int
    length: int
    device: torch.device


def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    """Zeroed bytes on `device`, which any stream or NIC may write at once."""
    if device.type == "cpu":
        return allocate_host(nbytes, device)
    with _allocating(nbytes, device):
        memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        with on_device(memory.device):
            memory.zero_()
        synchronize(memory.device)
    return memory


def allocate_host(nbytes: int, pool_device: torch.device) -> torch.Tensor:
    """Zeroed host bytes for copies to and from a pool on `pool_device`. They are pinned if that is a GPU."""
    with _allocating(nbytes, HOST):
        memory = _map_huge_pages(nbytes)
        pin(memory, pool_device)
    return torch.from_numpy(memory)


def _map_huge_pages(nbytes: int) -> NDArray[np.uint8]:
    """Huge pages make the kernel's page pinning and a NIC's translation cheaper."""
    mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, dtype=np.uint8)
    aligned = -whole.ctypes.data % HUGE_PAGE
    return whole[aligned : aligned + nbytes]


@contextlib.contextmanager
def _allocating(nbytes: int, device: torch.device) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, RuntimeError, AssertionError) as error:  # torch asserts on no CUDA
        raise ConfigError(f"cannot allocate {nbytes / 2**20:,.0f} MiB on {device}: {error}") from None


def bytes_at(address: int, nbytes: int, device: torch.device) -> torch.Tensor:
    """A tensor over these addresses, which it neither owns nor checks."""
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def has_uneven_halves(layout: KVLayout) -> bool:
    return layout.page_format == PLAIN and layout.v_head_dim != layout.head_dim


def split_halves(pages: torch.Tensor, rows: int, k_width: int) -> list[torch.Tensor]:
    """Views of K and V, each [..., 1, row, width], in dense pages [..., 1, 1, values] with uneven halves."""
    halves = pages.squeeze(-2).tensor_split([rows * k_width], -1)
    return [torch.unflatten(half, -1, (rows, -1)) for half in halves]


def page_shape(layout: KVLayout) -> Shape:
    """A page as (heads, halves, rows, bytes a row). Only a row has to be dense.

    A plain page's halves are K and V, and its rows are tokens. An opaque page's rows are tokens too where
    its size allows, so that an engine may interleave them with the heads. If K and V differ in size, this is
    only the shape of a dense page, which `split_halves` takes apart.
    """
    heads = len(layout.heads)
    size = head_bytes(layout)
    tokens = layout.block_size
    if has_uneven_halves(layout):
        return heads, 1, 1, size
    if layout.page_format == PLAIN:
        return heads, 2, tokens, size // (2 * tokens)
    if tokens % 2 == 0 and size % (tokens * ITEM_BYTES[layout.dtype]) == 0:
        return heads, 2, tokens // 2, size // tokens
    return heads, 1, 1, size


class _AllLayers:
    """Like tensors, one a layer, as a single one that has a row for each of their blocks, among others.

    So one call copies pages of any layers. A call for each layer would release the GIL each time, and beside
    a busy thread would wait some 5 ms to have it back. The other rows may not be memory at all.
    """

    def __init__(self, layers: Sequence[torch.Tensor]) -> None:
        lowest = min(layers, key=lambda layer: layer.data_ptr())
        word = lowest.element_size()
        offsets = [(layer.data_ptr() - lowest.data_ptr()) // word for layer in layers]
        block_stride, *page_strides = lowest.stride()
        row_stride = math.gcd(block_stride, *offsets) or 1
        self._first_rows = np.array(offsets, dtype=np.int64) // row_stride
        self._blocks = len(lowest)
        self._rows_a_block = block_stride // row_stride
        count = int(self._first_rows.max()) + (len(lowest) - 1) * self._rows_a_block + 1
        if len({layer.untyped_storage().data_ptr() for layer in layers}) > 1:
            nbytes = max(offsets) * word + _span(lowest.view(torch.uint8)).length
            whole = bytes_at(lowest.data_ptr(), nbytes, lowest.device).view(lowest.dtype)
        else:
            whole = lowest
        self.rows = whole.as_strided((count, *lowest.shape[1:]), (row_stride, *page_strides))

    def select(self, layers: range, blocks: Blocks, heads: range) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows cut to these heads, and on their device an index of [layer, block] into them."""
        if len(blocks) and not 0 <= blocks.min() <= blocks.max() < self._blocks:
            raise IndexError(f"a block is outside the pool's {self._blocks}")
        first_rows = self._first_rows[layers.start : layers.stop, None]
        index = torch.from_numpy(first_rows + blocks.astype(np.int64, copy=False) * self._rows_a_block)
        # A copy from pageable memory has read it by the time that it returns.
        return self.rows[:, heads.start : heads.stop], index.to(self.rows.device, non_blocking=True)


class Memory:
    """A pool's memory as the data plane sees it: its geometry, its regions, and copies to and from it.

    Each layer is byte tensors of [block, head, half, row, byte]: one, or one for each half. Only the
    halves of a pair whose rows differ in size may differ in their strides.
    """

    def __init__(self, layers: Sequence[Sequence[torch.Tensor]]) -> None:
        first, last = layers[0][0], layers[0][-1]
        uneven = first.shape[-1] != last.shape[-1]
        forms = [(like.stride(), like.shape, first.device) for like in (first, last if uneven else first)]
        for number, layer in enumerate(layers):
            if len(layer[-1]) != len(first) or any(
                (tensor.stride(), tensor.shape, tensor.device) != forms[half]
                for half, tensor in enumerate(layer)
            ):
                raise ConfigError(f"layer {number} differs from layer 0 in its blocks, strides or device")
        if first.device.type not in ("cpu", "cuda"):
            raise ConfigError(f"a pool must be on the CPU or a CUDA device, not on {first.device}")
        if _overlaps_itself(first) or _overlaps_itself(last):
            raise ConfigError("the tensors' elements share memory, as after expand(): they would need a copy")
        self.device = first.device
        self.blocks, heads, halves, rows, row_bytes = first.shape
        self.geometry = Geometry(
            bases=tuple(tuple(half.data_ptr() for t in layer for half in t.unbind(2)) for layer in layers),
            shape=(heads, halves * len(layers[0]), rows, row_bytes),
            block_stride=first.stride(0),
            head_stride=first.stride(1),
            row_stride=first.stride(3),
            v=HalfGeometry(last.shape[-1], last.stride(0), last.stride(1), last.stride(3))
            if uneven
            else None,
        )
        if _aliased(self.geometry, self.blocks):
            raise ConfigError("two layers, or a layer's K and V, share memory: give each only once")
        self.regions = _regions(tensor for layer in layers for tensor in layer)
        # torch's indexed copies go element by element, so they get the widest elements that fit.
        offsets = [number for layer in layers for t in layer for number in (t.data_ptr(), t.storage_offset())]
        width = math.gcd(8, row_bytes, last.shape[-1], *first.stride()[:-1], *last.stride()[:-1], *offsets)
        self._word = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[width]
        self._layers = [[tensor.view(self._word) for tensor in layer] for layer in layers]

    @functools.cached_property
    def _parts(self) -> list[_AllLayers]:
        """The whole pages, or else their K and their V."""
        return [_AllLayers(part) for part in zip(*self._layers, strict=True)]

    @torch.inference_mode()
    def gather(self, layers: range, blocks: Blocks, heads: range, out: torch.Tensor) -> None:
        """Copy pages to `out`, bytes as [layer, block, head, *geometry.head_shape]. Each layer is dense.

        On a GPU this and `scatter` only queue the copy on the current stream.
        """
        out = out.view(self._word)
        parts = [part.select(layers, blocks, heads) for part in self._parts]
        if len(parts) > 1:
            halves = [rows[index].flatten(3) for rows, index in parts]
            _copy_layers(out, torch.cat(halves, dim=3).view(out.shape))
            return
        ((rows, index),) = parts
        if is_gpu(self.device):
            _copy_layers(out, rows[index])
        elif out.is_contiguous():
            torch.index_select(rows, 0, index.flatten(), out=out.flatten(0, 1))  # a memcpy for each page
        else:
            torch.ops.aten.index.Tensor_out(rows, [index], out=out)

    @torch.inference_mode()
    def scatter(self, layers: range, blocks: Blocks, heads: range, source: torch.Tensor) -> None:
        """The reverse of `gather`, from a `source` that is dense as a whole."""
        pages = source.view(self._word).flatten(0, 1).to(self.device, non_blocking=True)
        if self.geometry.v:
            halves = split_halves(pages, *self._parts[0].rows.shape[-2:])
        else:
            halves = list(pages.chunk(len(self._parts), dim=2))
        for part, half in zip(self._parts, halves, strict=True):
            rows, index = part.select(layers, blocks, heads)
            _write_rows(rows, index.flatten(), half)

    def checksum(self, blocks: Blocks, heads: range, layers: range | None = None) -> int:
        """CRC-32 of these pages, by default of every layer, in an order that no stride changes."""
        page = (len(heads), *self.geometry.head_shape)
        step = max(1, CHECKSUM_BUFFER // math.prod(page))
        buffer = pinned_zeros((1, step, *page), torch.uint8, self.device)
        crc = 0
        for layer in range(len(self._layers)) if layers is None else layers:
            for start in range(0, len(blocks), step):
                batch = blocks[start : start + step]
                with on_device(self.device):
                    self.gather(range(layer, layer + 1), batch, heads, buffer[:, : len(batch)])
                synchronize(self.device)
                crc = zlib.crc32(buffer[0, : len(batch)].numpy().data, crc)
        return crc


def _copy_layers(into: torch.Tensor, source: torch.Tensor) -> None:
    """With one call. A copy from a GPU to host memory that has gaps would block, so it goes by layer."""
    if into.is_contiguous():
        into.copy_(source, non_blocking=True)
    else:
        torch._foreach_copy_(into.unbind(), source.unbind(), non_blocking=True)


def _write_rows(rows: torch.Tensor, index: torch.Tensor, source: torch.Tensor) -> None:
    """On a GPU, a deterministic `index_copy_` would read and rewrite all the rows unless they are dense."""
    if torch.are_deterministic_algorithms_enabled() and is_gpu(rows.device) and not rows.is_contiguous():
        torch._foreach_copy_([rows[row] for row in index.tolist()], source.unbind())
    else:
        rows.index_copy_(0, index, source)


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two of its elements may lie at one address, judging by its strides."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _aliased(geometry: Geometry, blocks: int) -> bool:
    """Whether two bases are equal, or one is where a block of another starts."""
    strides = max(1, geometry.block_stride), max(1, (geometry.v or geometry.k).block_stride)
    bases = [(base, strides[half]) for layer in geometry.bases for half, base in enumerate(layer)]
    ordered = sorted(((stride, base % stride), base // stride) for base, stride in bases)
    return len({base for base, _ in bases}) < len(bases) or any(
        offset == next_offset and next_block - block < blocks
        for (offset, block), (next_offset, next_block) in itertools.pairwise(ordered)
    )


def _span(tensor: torch.Tensor) -> Region:
    length = 1 + sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return Region(tensor.data_ptr(), length, tensor.device)


def _regions(tensors: Iterable[torch.Tensor]) -> list[Region]:
    storages = defaultdict(list)
    for tensor in tensors:
        storages[tensor.untyped_storage().data_ptr()].append(_span(tensor))
    return join_regions(
        region for spans in storages.values() for region in join_regions(spans, one_allocation=True)
    )


def join_regions(regions: Iterable[Region], *, one_allocation: bool = False) -> list[Region]:
    """Regions of one device, in order, with those that overlap or touch joined.

    A NIC cannot register two of a GPU's allocations as one. So there, regions that only touch stay apart,
    unless they are known to be of `one_allocation`, and a transport must cut its reads at their edges.
    """
    joined: list[Region] = []
    for address, length, device in sorted(regions, key=lambda region: region.address):
        start, stop = address, address + length
        gap = address - joined[-1].address - joined[-1].length if joined else 1
        if gap < 0 or (gap == 0 and (one_allocation or not is_gpu(device))):
            last = joined.pop()
            start, stop = last.address, max(stop, last.address + last.length)
        joined.append(Region(start, stop - start, device))
    return joined
