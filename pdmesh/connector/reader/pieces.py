"""How many pieces a load would move, and whether its owner should gather them. It does no I/O."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pdmesh.data.plan import Blocks, Pages, consecutive, paired_runs

FEW_PIECES = 256  # posting these takes less than asking the owner to gather them


class Pieces(NamedTuple):
    """The size of one group's share of a load."""

    nbytes: int
    direct: int  # how many pieces a direct read has, once neighbours are merged
    gathered: int


def count_pieces(source: Pages, into: Pages, at_least: int, dense: tuple[bool, bool]) -> Pieces:
    """Count without planning the read. A `dense` end is staged already, so its blocks are all neighbours.

    `source` may know only the first of its blocks, and the rest are taken to be like those. If pieces have
    `at_least` so many bytes without any merging, the block lists are not looked at.
    """
    layers, blocks = len(into.layers), len(into.blocks)
    sides = (source, source if dense[1] else into)

    def pieces_in(pages: int) -> int:
        theirs, ours = (side._replace(layers=side.layers[:1], blocks=np.arange(pages)) for side in sides)
        return len(paired_runs(theirs, ours)[0])

    pieces = blocks * (in_a_page := pieces_in(1))
    if into.nbytes < layers * pieces * at_least and pieces_in(2) < 2 * in_a_page:
        lists = [side.blocks for side, staged in zip((source, into), dense, strict=True) if not staged]
        pieces -= int((blocks - 1) * _share_of_neighbours(lists))
    return Pieces(into.nbytes, layers * pieces, layers)


def _share_of_neighbours(lists: list[Blocks]) -> float:
    """The share of blocks that follow straight on from the one before, in every list."""
    if not lists:
        return 1.0
    known = min(map(len, lists))
    follows = consecutive([blocks[:known] for blocks in lists], [1] * len(lists))
    return np.count_nonzero(follows) / max(1, known - 1)


def worth_gathering(groups: Iterable[Pieces], min_piece_bytes: int) -> bool:
    """Whether the mean piece is too small, and gathering would at least halve their number."""
    nbytes, direct, gathered = map(sum, zip(Pieces(0, 0, 0), *groups, strict=True))
    return direct > max(FEW_PIECES, 2 * gathered) and nbytes < direct * min_piece_bytes
