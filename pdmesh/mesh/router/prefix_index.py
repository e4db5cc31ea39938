"""A router's index of which nodes hold which blocks. It does no I/O, and needs no torch.

Nodes are numbered, and a set of them is the bits of one integer, so a lookup costs the same for a thousand
nodes as for one. Caches evict a prompt's tail before its head, so prefixes are found by bisection: a node
that has a hole in one is overrated, which costs time and never a wrong token.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from pdmesh.cache.events import POOL

PROBES = 32  # the places at which all nodes' prefixes are compared

Flags = NDArray[np.bool_]


class PrefixIndex:
    """A map from block hashes to the nodes that hold them, in their pool or in a tier below it."""

    def __init__(self) -> None:
        self._media: defaultdict[int, dict[str, set[Hashable]]] = defaultdict(dict)
        self._holders: dict[Hashable, int] = {}  # in any medium
        self._lenders: dict[Hashable, int] = {}  # in the pool

    def __len__(self) -> int:
        return len(self._holders)

    def store(self, node: int, medium: str, hashes: Iterable[Hashable]) -> None:
        held = self._media[node].setdefault(medium, set())
        bit = 1 << node
        new = set(hashes) - held
        held |= new
        for table in (self._holders, self._lenders) if medium == POOL else (self._holders,):
            for key in new:
                table[key] = table[key] | bit if key in table else bit

    def evict(self, node: int, medium: str, hashes: Iterable[Hashable]) -> None:
        media = self._media[node]
        held = media.get(medium, set())
        gone = held.intersection(hashes)
        held -= gone
        if medium == POOL:
            _clear(self._lenders, node, gone)
        for elsewhere in media.values():
            gone = gone - elsewhere
        _clear(self._holders, node, gone)

    def forget(self, node: int) -> None:
        media = self._media.pop(node, {})
        _clear(self._lenders, node, media.get(POOL, ()))
        _clear(self._holders, node, set().union(*media.values()))

    def depth(self, node: int, hashes: Sequence[Hashable]) -> int:
        """How many leading blocks one node holds."""
        return _depth(self._holders, 1 << node, hashes)

    def depths(self, nodes: int, hashes: Sequence[Hashable]) -> NDArray[np.int64]:
        """`depth` for nodes 0 to `nodes`, rounded down by at most the longest one's 1/PROBES."""
        longest = _depth(self._holders, -1, hashes)
        if not longest:
            return np.zeros(nodes, np.int64)
        probes = min(PROBES, longest)
        holders = -1  # every node, to begin with
        sets = []
        for probe in range(1, probes + 1):
            holders &= self._holders.get(hashes[probe * longest // probes - 1], 0)
            sets.append(holders)
        passed: NDArray[np.int64] = unpack(sets, nodes).sum(axis=0, dtype=np.int64)
        return passed * longest // probes

    def lenders(self, among: Flags, hashes: Sequence[Hashable]) -> tuple[int, Flags]:
        """The longest prefix that any of these nodes has in its pool, and those that have it."""
        wanted = pack(among)
        depth = _depth(self._lenders, wanted, hashes)
        holders = self._lenders[hashes[depth - 1]] & wanted if depth else 0
        return depth, unpack([holders], len(among))[0]


def _depth(table: dict[Hashable, int], nodes: int, hashes: Sequence[Hashable]) -> int:
    return bisect_left(hashes, True, key=lambda key: not table.get(key, 0) & nodes)


def _clear(table: dict[Hashable, int], node: int, hashes: Iterable[Hashable]) -> None:
    others = ~(1 << node)
    for key in hashes:
        if left := table[key] & others:
            table[key] = left
        else:
            del table[key]


def pack(nodes: Flags) -> int:
    """A set of nodes, as the bits of one integer."""
    return int.from_bytes(np.packbits(nodes, bitorder="little").tobytes(), "little")


def unpack(sets: list[int], nodes: int) -> Flags:
    """A row for each set, and a column for each node."""
    data = b"".join(bits.to_bytes((nodes + 7) // 8, "little") for bits in sets)
    rows = np.frombuffer(data, np.uint8).reshape(len(sets), -1)
    return np.unpackbits(rows, axis=1, count=nodes, bitorder="little").view(np.bool_)
