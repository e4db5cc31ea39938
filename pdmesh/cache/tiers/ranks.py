"""One prompt's prefetches on all the ranks of a tensor-parallel model."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future

from pdmesh.cache.tiers.device import PoolLoad
from pdmesh.cache.tiers.prefetch import Prefetch
from pdmesh.threads import shared_future


class RankedPrefetch:
    """A block is usable only if every rank has its share of it.

    `done` waits for every rank, each of which ends at its own miss or time-out. One that ends first,
    with all or with little, stops no other.
    """

    def __init__(self, ranks: Sequence[Prefetch]) -> None:
        self.done: Future[None] = shared_future()
        self._ranks = ranks
        self._running = len(ranks)
        self._lock = threading.Lock()
        for rank in ranks:
            rank.done.add_done_callback(self._ended)

    def take(self) -> int:
        return min(rank.take() for rank in self._ranks)

    def load(self, start: int, blocks: Sequence[int]) -> list[PoolLoad]:
        """One for each rank, into the same blocks of its own pool."""
        # The shortest goes first: if any rank refuses, it does, before a copy has begun.
        loads = {rank: rank.load(start, blocks) for rank in sorted(self._ranks, key=Prefetch.take)}
        return [loads[rank] for rank in self._ranks]

    def close(self) -> None:
        for rank in self._ranks:
            rank.close()

    def _ended(self, _: Future[None]) -> None:
        with self._lock:
            self._running -= 1
            last = not self._running
        if last:
            self.done.set_result(None)
