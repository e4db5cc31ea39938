"""Which ranks of two engines meet. Owners and readers work it out alike, and so need not tell each other.

Rank r of n stands for the part from r/n to (r+1)/n of its engine. An owner and a reader are *neighbours* if
their parts overlap and they have a layer of some group in common. However a group is shared among ranks, a
reader's neighbours hold all that it needs, and every owner has a neighbour.
"""

from collections.abc import Mapping
from typing import NamedTuple

from pdmesh.layout import KVLayout

Layouts = Mapping[str, KVLayout]  # one connector's, by group. A lone pool is the group ""


class TpRank(NamedTuple):
    """A connector's place among the tensor-parallel ranks of its pipeline stage."""

    rank: int
    size: int

    @classmethod
    def of(cls, layouts: Layouts) -> "TpRank":
        for layout in layouts.values():
            return cls(layout.tp_rank, layout.tp_size)
        return cls(0, 1)

    def overlapping(self, size: int) -> range:
        """Those of another engine's `size` ranks whose parts overlap this one's."""
        return range(self.rank * size // self.size, -(-(self.rank + 1) * size // self.size))

    def overlaps(self, other: "TpRank") -> bool:
        return other.rank in self.overlapping(other.size)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def are_neighbours(ours: Layouts, theirs: Layouts) -> bool:
    return TpRank.of(ours).overlaps(TpRank.of(theirs)) and any(
        name in theirs and overlap(layout.stage, theirs[name].stage) for name, layout in ours.items()
    )


def in_group(name: str) -> str:
    """The start of a message about this group."""
    return f"group {name!r}: " if name else ""
