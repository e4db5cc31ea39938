"""Transfer plans: block lists turned into merged byte ranges, with no Python loop over many pieces.

Both ends of a read walk the same logical bytes in the same order: layer by layer, block by block, and inside
a page in the source's `Order`. So pools with unlike strides exchange the right bytes, and pools with like
strides do so in long runs.

numpy releases the GIL for any call on more than 500 elements, and beside a thread that is busy in Python it
takes 5 ms to get it back. So a plan is made in batches of that size, unless it is huge.
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache, partial, reduce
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
ADDRESSES = range(2**62)  # sums of two stay inside int64
BATCH = 499  # pieces: with the one edge more that `_merge` adds, the most for which numpy keeps the GIL
FEW = 128  # pieces: up to so many, a Python loop is quicker than numpy's first few calls
MAX_BATCHED = 1 << 16  # pieces: a longer plan would keep the GIL from other threads for milliseconds


@dataclass(frozen=True)
class HalfGeometry:
    """The row size and the strides of one half of a page, K or V."""

    row_bytes: int
    block_stride: int
    head_stride: int
    row_stride: int


@dataclass(frozen=True)
class Geometry:
    """The addresses and strides of a pool's bytes. Strides are in bytes. It is sent in handshakes."""

    bases: tuple[tuple[int, ...], ...]  # [layer][half]: the address of block 0
    shape: Shape
    block_stride: int
    head_stride: int
    row_stride: int
    v: HalfGeometry | None = None  # if V's rows differ in size from K's, which the fields above then describe

    @property
    def k(self) -> HalfGeometry:
        return HalfGeometry(self.shape[-1], self.block_stride, self.head_stride, self.row_stride)

    @cached_property
    def head_shape(self) -> tuple[int, int, int]:
        """One head's part of a page, in a dense buffer. Halves of unlike size make one row there."""
        _, halves, rows, row_bytes = self.shape
        return (1, 1, rows * (row_bytes + self.v.row_bytes)) if self.v else (halves, rows, row_bytes)

    @cached_property
    def head_bytes(self) -> int:
        return math.prod(self.head_shape)

    @cached_property
    def head_form(self) -> tuple[int, ...]:
        """What two geometries must have in common to exchange pages."""
        return *self.shape[1:], (self.v or self.k).row_bytes

    @property
    def invalid_part(self) -> str:
        """The name of the part of a peer's geometry that is out of range, or "" if it is valid."""
        sizes = astuple(self.k) + astuple(self.v or self.k)
        if min(self.shape) < 1 or not all(size in ADDRESSES for size in sizes):
            return "page shape"
        if self.v and (self.shape[HALF] != 2 or self.v.row_bytes in (0, self.k.row_bytes)):
            return "page shape"
        if {len(halves) for halves in self.bases} != {self.shape[HALF]}:
            return "list of layers"
        return "" if all(base in ADDRESSES for halves in self.bases for base in halves) else "layer address"

    @cached_property
    def base_array(self) -> NDArray[np.int64]:
        return np.array(self.bases, dtype=np.int64)

    @cached_property
    def strides(self) -> tuple[int, float, int]:
        """Each axis's stride. Halves whose distance varies between layers count as infinitely far apart."""
        distances = {halves[-1] - halves[0] for halves in self.bases}
        regular = len(distances) == 1 and min(distances) > 0
        return self.head_stride, min(distances) if regular else math.inf, self.row_stride

    @cached_property
    def order(self) -> Order:
        """The order in which a page lies in memory."""
        outer, middle, inner = sorted((HEAD, HALF, ROW), key=lambda axis: -self.strides[axis])
        return outer, middle, inner

    @cached_property
    def walk(self) -> Callable[[range, Order, int], "Walk"]:
        """`_walk` with a cache, since every read of a link has the same arguments."""
        return lru_cache(maxsize=64)(partial(_walk, self))

    @cached_property
    def uneven_walk(self) -> Callable[[range, Order], "UnevenWalk"]:
        return lru_cache(maxsize=64)(partial(_uneven_walk, self))


class Walk(NamedTuple):
    """The pieces of some heads of block 0, in the order of transfer. Ints stand for every piece."""

    addresses: NDArray[np.int64]  # [layer, 1, piece]
    lengths: NDArray[np.int64] | int
    block_strides: NDArray[np.int64] | int
    listed: list[list[int]] | None = None  # `addresses` as [layer][piece], if they are few


class UnevenWalk(NamedTuple):
    """The same where K and V differ in size: every row of those heads, in the order of transfer."""

    addresses: NDArray[np.int64]  # [layer, row]
    lengths: NDArray[np.int64]
    block_strides: NDArray[np.int64]
    follows: NDArray[np.bool_]  # whether the next row lies straight after this one, in every page


class Pages(NamedTuple):
    """Some heads of some blocks in some layers."""

    geometry: Geometry
    layers: range
    blocks: Blocks
    heads: range

    @property
    def nbytes(self) -> int:
        return len(self.layers) * len(self.blocks) * len(self.heads) * self.geometry.head_bytes


def runs(pages: Pages, order: Order) -> Runs:
    """The ranges that hold `pages`. Neighbouring blocks of a layer are merged, a batch at a time."""
    if pages.geometry.v:
        return _plan([pages], _uneven_walks([pages], order))[0]
    return _plan([pages], [pages.geometry.walk(pages.heads, order, 0)])[0]


def paired_runs(source: Pages, into: Pages) -> tuple[Runs, Runs]:
    """Ranges of equal length, pair by pair, merged where both sides are neighbours."""
    order = source.geometry.order
    sides = (source, into)
    if source.geometry.v:
        walks = _uneven_walks(sides, order)
    else:
        walks = [side.geometry.walk(side.heads, order, 0) for side in sides]
        if walks[0].lengths != walks[1].lengths:
            piece = min(int(walk.lengths) for walk in walks)
            walks = [side.geometry.walk(side.heads, order, piece) for side in sides]
    theirs, ours = _plan(sides, walks)
    return theirs, ours


def total_bytes(runs: Runs) -> int:
    lengths = runs[:, 1]
    if len(runs) <= FEW:
        return sum(lengths.tolist())
    if len(runs) > MAX_BATCHED:
        return int(lengths.sum())
    return sum(int(np.add.reduce(lengths[at : at + BATCH])) for at in range(0, len(runs), BATCH))


def _plan(sides: Sequence[Pages], walks: Sequence[Walk]) -> list[Runs]:
    """The runs of each side. Every layer has the same ones but for its base, so blocks are merged once."""
    layers, blocks, pieces = len(sides[0].layers), len(sides[0].blocks), walks[0].addresses.shape[-1]
    total = layers * blocks * pieces
    if total <= FEW and (plans := _plan_few(sides, walks)):
        return plans
    limit = BATCH if pieces <= BATCH and total <= MAX_BATCHED else total
    steps = [_step(walk) for walk in walks] if blocks > 1 and pieces == 1 else [0]
    batches = []  # of runs of blocks: the first block of each on every side, and their lengths
    for at in range(0, blocks, limit // pieces):
        firsts, lengths = [side.blocks[at : at + limit // pieces] for side in sides], walks[0].lengths
        if all(steps) and np.count_nonzero(follows := consecutive(firsts, steps)):
            starts, counts = _merge(follows)
            firsts, lengths = [each[starts] for each in firsts], counts[:, None] * lengths
        batches.append((firsts, lengths))
    plans = []
    for number, (side, walk) in enumerate(zip(sides, walks, strict=True)):
        bases = walk.addresses[side.layers.start : side.layers.stop]
        plan = np.empty((layers, sum(len(firsts[0]) for firsts, _ in batches), pieces, 2), dtype=np.int64)
        at = 0
        for firsts, lengths in batches:
            offsets = firsts[number][:, None] * walk.block_strides
            columns = plan[:, at : at + len(offsets)]
            step = limit // (len(offsets) * pieces)
            for layer in range(0, layers, step):
                np.add(bases[layer : layer + step], offsets, out=columns[layer : layer + step, ..., 0])
                columns[layer : layer + step, ..., 1] = lengths
            at += len(offsets)
        plans.append(plan.reshape(-1, 2))
    return plans


def _plan_few(sides: Sequence[Pages], walks: Sequence[Walk]) -> list[Runs]:
    """`_plan` for a few pieces of one size. It gives nothing if any might merge."""
    plans = []
    for (_, layers, blocks, _), (_, length, stride, listed) in zip(sides, walks, strict=True):
        offsets = [block * stride for block in blocks.tolist()]
        if not listed or (len(offsets) > 1 and length in map(operator.sub, offsets[1:], offsets)):
            return []
        rows = listed[layers.start : layers.stop]
        vector = [length] * (2 * len(rows) * len(offsets) * len(listed[0]))
        vector[::2] = [address + offset for row in rows for offset in offsets for address in row]
        try:
            packed = bytearray(struct.pack(f"{len(vector)}q", *vector))
        except struct.error:  # a peer's geometry may lead out of range, and then the system call refuses
            return []
        plans.append(np.ndarray((len(vector) // 2, 2), np.int64, packed))
    return plans


def _walk(geometry: Geometry, heads: range, order: Order, piece: int) -> Walk:
    """Cut these heads into pieces of `piece` bytes; with 0, the largest that are contiguous in `order`."""
    sizes = (len(heads), geometry.shape[HALF], geometry.shape[ROW])
    row_bytes = geometry.shape[-1]
    if not piece:
        piece = row_bytes
        for axis in reversed(order):
            if sizes[axis] > 1 and geometry.strides[axis] != piece:
                break
            piece *= sizes[axis]
    index = np.unravel_index(
        np.arange(0, math.prod(sizes), piece // row_bytes), [sizes[axis] for axis in order]
    )
    head, half, row = (index[order.index(axis)] for axis in (HEAD, HALF, ROW))
    within = (head + heads.start) * geometry.head_stride + row * geometry.row_stride
    addresses = geometry.base_array[:, None, half] + within
    listed = addresses[:, 0].tolist() if len(within) <= FEW else None
    return Walk(addresses, piece, geometry.block_stride, listed)


def _uneven_walk(geometry: Geometry, heads: range, order: Order) -> UnevenWalk:
    assert geometry.v
    sizes = (len(heads), 2, geometry.shape[ROW])
    index = np.unravel_index(np.arange(math.prod(sizes)), [sizes[axis] for axis in order])
    head, half, row = (index[order.index(axis)] for axis in (HEAD, HALF, ROW))
    lengths, block_strides, head_strides, row_strides = np.array([astuple(geometry.k), astuple(geometry.v)])[
        half
    ].T
    addresses = geometry.base_array[:, half] + (head + heads.start) * head_strides + row * row_strides
    follows = (np.diff(addresses) == lengths[:-1]).all(axis=0) & (np.diff(block_strides) == 0)
    return UnevenWalk(addresses, lengths, block_strides, follows)


def _uneven_walks(sides: Sequence[Pages], order: Order) -> list[Walk]:
    """A walk for each side, whose pieces are the rows that are neighbours on all sides."""
    walks = [side.geometry.uneven_walk(side.heads, order) for side in sides]
    rows, _ = _merge(reduce(np.logical_and, [walk.follows for walk in walks]))
    lengths = np.add.reduceat(walks[0].lengths, rows)
    return [Walk(walk.addresses[:, None, rows], lengths, walk.block_strides[rows]) for walk in walks]


def _step(walk: Walk) -> int:
    """For pages of one piece, how many blocks on the next piece may follow straight on; 0 if it cannot.

    That is 1 in a dense pool. It is more where a block begins at every head, as gathered pages do.
    """
    length, stride = (n if isinstance(n, int) else n.item() for n in (walk.lengths, walk.block_strides))
    return length // stride if stride and length % stride == 0 else 0


def consecutive(lists: Sequence[Blocks], steps: Sequence[int]) -> NDArray[np.bool_]:
    """Which blocks follow straight on from the one before, in all of these lists."""
    follows: list[NDArray[np.bool_]] = [
        blocks[1:] - blocks[:-1] == step for blocks, step in zip(lists, steps, strict=True)
    ]
    return reduce(np.logical_and, follows)


def _merge(follows: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each run's first item and its count, given which items follow straight on from the one before."""
    edges = np.empty(len(follows) + 2, dtype=np.bool_)
    edges[0] = edges[-1] = True
    np.logical_not(follows, out=edges[1:-1])
    (bounds,) = edges.nonzero()
    return bounds[:-1], bounds[1:] - bounds[:-1]
