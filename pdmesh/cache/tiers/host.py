"""The host tier: slots of the arena that are kept once their move has ended."""

from collections import OrderedDict
from collections.abc import Generator, Sequence
from itertools import islice, takewhile

from pdmesh.cache.tiers.arena import Arena
from pdmesh.cache.tiers.tier import BlockMove, OnEvent, Tier


class HostTier(Tier):
    """The tier in host memory: an LRU map from hashes to slots of the arena.

    It copies nothing and never blocks, so any thread may call it. It shares the arena's lock.
    """

    name = "host"

    def __init__(self, arena: Arena, capacity: int, on_event: OnEvent) -> None:
        super().__init__()
        self._arena = arena
        self._capacity = capacity
        self._on_event = on_event
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first
        arena.reclaim = self._reclaim

    def write(self, moves: Sequence[BlockMove]) -> None:
        with self._arena.lock:
            kept = moves[: self._capacity]
            new = {move.hash: move.slot for move in kept if move.hash not in self._slots}
            self._arena.hold(new.values())
            self._slots.update(new)
            self._touch([move.hash for move in kept])
            self._evict(list(islice(self._slots, max(0, len(self._slots) - self._capacity))))
            if new:
                self._on_event(self.name, list(new), [])
        self.count("dropped", len(moves) - len(kept))

    def read(self, hashes: Sequence[bytes]) -> Generator[list[BlockMove], None, None]:
        with self._arena.lock:
            found = self.hold(list(takewhile(self._slots.__contains__, hashes)))
        if found:
            yield [self._loaded(key, found[key]) for key in hashes[: len(found)]]

    def hold(self, hashes: Sequence[bytes]) -> dict[bytes, int]:
        """The slots of those blocks that it has, wherever they are in the chain."""
        with self._arena.lock:
            found = {key: self._slots[key] for key in hashes if key in self._slots}
            self._arena.hold(found.values())
            self._touch(list(found))
            return found

    @property
    def blocks(self) -> int:
        return len(self._slots)

    def close(self) -> None:
        with self._arena.lock:
            self._arena.release(self._slots.values())
            self._slots.clear()
            self._capacity = 0

    def _touch(self, chain: list[bytes]) -> None:
        for key in reversed(chain):
            self._slots.move_to_end(key)

    def _reclaim(self, count: int) -> None:
        idle = (key for key, slot in self._slots.items() if self._arena.holders(slot) == 1)
        self._evict(list(islice(idle, count)))

    def _evict(self, hashes: list[bytes]) -> None:
        """A slot that a move still holds outlives its entry."""
        if hashes:
            self._arena.release([self._slots.pop(key) for key in hashes])
            self._on_event(self.name, [], hashes)
