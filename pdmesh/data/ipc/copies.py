"""Copies between two pools that one GPU can address: a gather and a scatter, whatever the layers and strides.

A GPU has one address space. So all of a pool's layers can be seen as one table of equal units of bytes, and a
slice as a list of rows in each of two tables. The unit is the largest that both pools' strides allow: a whole
page if they are alike, and one head of one token if their orders differ.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pdmesh.data.ipc.sharing import tensor_at
from pdmesh.data.plan import HALF, HEAD, ROW, Geometry, Order, Pages

BATCH_BYTES = 32 << 20  # of GPU memory for one gather and its indices, unless a single page needs more
INDEX_BYTES = 16  # for each unit
# torch's indexed copies go element by element, so they get the widest elements that fit.
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Numbers = NDArray[np.int64]


class _PageRows(NamedTuple):
    """The rows of some heads of block 0, in the order of transfer."""

    addresses: Numbers  # [layer, row]
    lengths: Numbers
    block_strides: Numbers

    @classmethod
    def of(cls, geometry: Geometry, heads: range, order: Order) -> "_PageRows":
        sizes = (len(heads), geometry.shape[HALF], geometry.shape[ROW])
        index = np.unravel_index(np.arange(math.prod(sizes)), [sizes[axis] for axis in order])
        head, half, row = (index[order.index(axis)] for axis in (HEAD, HALF, ROW))
        by_half = np.array([astuple(geometry.k), astuple(geometry.v or geometry.k)])
        lengths, block_strides, head_strides, row_strides = by_half[half].T
        within = (head + heads.start) * head_strides + row * row_strides
        return cls(geometry.base_array[:, half] + within, lengths, block_strides)

    @property
    def follows(self) -> NDArray[np.bool_]:
        """Whether the next row lies straight after this one, in every page."""
        adjacent: NDArray[np.bool_] = (np.diff(self.addresses) == self.lengths[:-1]).all(axis=0)
        return np.where(np.diff(self.block_strides) == 0, adjacent, False)


class _UnitTable:
    """One pool's memory as a table of units, which starts at the first byte that is copied."""

    def __init__(self, rows: _PageRows, unit: int, word: int, blocks: int, device: torch.device) -> None:
        origin = int(rows.addresses.min())
        end = int((rows.addresses + rows.lengths + (blocks - 1) * rows.block_strides).max())
        self.tensor = tensor_at(origin, ((end - origin) // unit, unit // word), WORDS[word], device)
        row_starts = np.cumsum(rows.lengths) - rows.lengths
        unit_starts = np.arange(0, rows.lengths.sum(), unit)
        row = np.searchsorted(row_starts, unit_starts, side="right") - 1
        self._firsts = (rows.addresses[:, row] + (unit_starts - row_starts[row]) - origin) // unit
        self._steps = rows.block_strides[row] // unit

    def index(self, pages: Pages, numbers: Numbers) -> Numbers:
        """The units of some of `pages`, which are numbered layer by layer."""
        layers, blocks = np.divmod(numbers, len(pages.blocks))
        units: Numbers = self._firsts[pages.layers.start + layers] + pages.blocks[blocks, None] * self._steps
        return units.ravel()


class PageCopier:
    """The copier of some heads of one pool's pages to some heads of another's."""

    def __init__(self, source: Pages, into: Pages, blocks: tuple[int, int], device: torch.device) -> None:
        """`blocks` says how many each pool has. No later copy may name one beyond them."""
        sides = [_PageRows.of(side.geometry, side.heads, source.geometry.order) for side in (source, into)]
        (starts,) = np.append(True, ~(sides[0].follows & sides[1].follows)).nonzero()
        sizes = [np.add.reduceat(sides[0].lengths, starts)]  # of the runs that are dense at both ends
        for side in sides:
            sizes += [side.addresses[:, starts].ravel() - side.addresses.min(), side.block_strides]
        self.unit = int(np.gcd.reduce(np.concatenate(sizes)))
        word = math.gcd(max(WORDS), self.unit, *(int(side.addresses.min()) for side in sides))
        self._source, self._into = (
            _UnitTable(side, self.unit, word, count, device)
            for side, count in zip(sides, blocks, strict=True)
        )
        units_a_page = int(sides[0].lengths.sum()) // self.unit
        self._batch_pages = max(1, BATCH_BYTES // (units_a_page * (self.unit + INDEX_BYTES)))
        self._device = device

    @torch.inference_mode()
    def copy(self, source: Pages, into: Pages) -> None:
        """Queue the copy on the calling thread's stream."""
        table = self._source.tensor
        for numbers in self._batches(len(source.layers) * len(source.blocks)):
            index = np.stack([self._source.index(source, numbers), self._into.index(into, numbers)])
            theirs, ours = torch.from_numpy(index).to(self._device, non_blocking=True).unbind()
            units = torch.empty((len(ours), table.shape[1]), dtype=table.dtype, device=self._device)
            torch.index_select(table, 0, theirs, out=units)
            self._into.tensor.index_copy_(0, ours, units)
            del units  # so that the next batch reuses its memory

    def _batches(self, pages: int) -> Iterator[Numbers]:
        for start in range(0, pages, self._batch_pages):
            yield np.arange(start, min(pages, start + self._batch_pages))


def blocks_within(geometry: Geometry, memory: Sequence[range]) -> int:
    """How many of a pool's blocks lie inside `memory`. Each half of each layer must keep to one range."""
    heads, _, rows, _ = geometry.shape
    counts = []
    for bases in geometry.bases:
        for base, half in zip(bases, (geometry.k, geometry.v or geometry.k), strict=False):
            end = next((each.stop for each in memory if base in each), base)
            room = end - base - (heads - 1) * half.head_stride - (rows - 1) * half.row_stride - half.row_bytes
            counts.append(0 if room < 0 else 1 + room // (half.block_stride or room + 1))
    return min(counts)
