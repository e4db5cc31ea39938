"""From block lists to merged byte ranges, with no Python loop per piece.

Both ends of a read walk the same logical bytes in the same order: layer by layer, block by block, and inside
a page in the source's `Order`. So pools with unlike strides exchange the right bytes, and pools with like
strides do so in long runs.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Blocks = NDArray[np.int64]
Runs = NDArray[np.int64]  # [run, (address, length)]: the layout of an array of struct iovec
Shape = tuple[int, int, int, int]  # of a page: heads, halves, rows, bytes a row
Axis = Literal[0, 1, 2]
Order = tuple[Axis, Axis, Axis]  # a page's axes, outermost first

HEAD: Axis = 0
HALF: Axis = 1
ROW: Axis = 2


@dataclass(frozen=True)
class Geometry:
    """Where a pool's bytes are. Strides are in bytes."""

    bases: tuple[tuple[int, ...], ...]  # [layer][half]: the address of block 0
    shape: Shape
    block_stride: int
    head_stride: int
    row_stride: int

    @cached_property
    def base_array(self) -> NDArray[np.int64]:
        return np.array(self.bases, dtype=np.int64)

    @cached_property
    def strides(self) -> tuple[int, float, int]:
        """By axis. Halves whose distance varies from layer to layer count as infinitely far apart."""
        distances = {halves[-1] - halves[0] for halves in self.bases}
        regular = len(distances) == 1 and min(distances) > 0
        return self.head_stride, min(distances) if regular else math.inf, self.row_stride

    @cached_property
    def order(self) -> Order:
        """The order in which a page lies in memory."""
        outer, middle, inner = sorted((HEAD, HALF, ROW), key=lambda axis: -self.strides[axis])
        return outer, middle, inner


class Pages(NamedTuple):
    """Some heads of some blocks in some layers."""

    geometry: Geometry
    layers: range
    blocks: Blocks
    heads: range

    @property
    def nbytes(self) -> int:
        return len(self.layers) * len(self.blocks) * len(self.heads) * math.prod(self.geometry.shape[1:])


def runs(pages: Pages, order: Order) -> Runs:
    """The ranges that hold `pages`, with neighbours merged."""
    piece = _piece_bytes(pages, order)
    addresses = _addresses(pages, order, piece)
    firsts, lengths = _merge(addresses[1:] - addresses[:-1] == piece, piece)
    return _pack(addresses[firsts], lengths)


def paired_runs(source: Pages, into: Pages) -> tuple[Runs, Runs]:
    """Ranges of equal length, pair by pair, merged where both sides are neighbours."""
    order = source.geometry.order
    piece = min(_piece_bytes(source, order), _piece_bytes(into, order))
    theirs, ours = _addresses(source, order, piece), _addresses(into, order, piece)
    firsts, lengths = _merge((theirs[1:] - theirs[:-1] == piece) & (ours[1:] - ours[:-1] == piece), piece)
    return _pack(theirs[firsts], lengths), _pack(ours[firsts], lengths)


def _sizes(pages: Pages) -> tuple[int, int, int]:
    return len(pages.heads), pages.geometry.shape[HALF], pages.geometry.shape[ROW]


def _piece_bytes(pages: Pages, order: Order) -> int:
    """How many bytes of a page lie together when it is walked in this order."""
    sizes, piece = _sizes(pages), pages.geometry.shape[-1]
    for axis in reversed(order):
        if sizes[axis] > 1 and pages.geometry.strides[axis] != piece:
            break
        piece *= sizes[axis]
    return piece


def _addresses(pages: Pages, order: Order, piece: int) -> NDArray[np.int64]:
    """The address of every piece, in walking order."""
    geometry, sizes = pages.geometry, _sizes(pages)
    walk = [sizes[axis] for axis in order]
    index = np.unravel_index(np.arange(0, math.prod(walk), piece // geometry.shape[-1]), walk)
    head, half, row = (index[order.index(axis)] for axis in (HEAD, HALF, ROW))
    within = (head + pages.heads.start) * geometry.head_stride + row * geometry.row_stride
    in_block_zero = geometry.base_array[pages.layers.start : pages.layers.stop, half] + within
    addresses: NDArray[np.int64] = in_block_zero[:, None, :] + (pages.blocks * geometry.block_stride)[:, None]
    return addresses.ravel()


def _merge(follows: NDArray[np.bool_], piece: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each run's first piece and its length, given which pieces follow straight on from the one before."""
    edges = np.ones(len(follows) + 2, dtype=np.bool_)
    np.logical_not(follows, out=edges[1:-1])
    (bounds,) = edges.nonzero()
    return bounds[:-1], (bounds[1:] - bounds[:-1]) * piece


def _pack(addresses: NDArray[np.int64], lengths: NDArray[np.intp]) -> Runs:
    packed = np.empty((len(addresses), 2), dtype=np.int64)
    packed[:, 0], packed[:, 1] = addresses, lengths
    return packed
