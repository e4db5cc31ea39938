"""Block numbers, their reference counts and their hashes. It touches no memory and does no I/O."""

from collections.abc import Callable, Iterable, Sequence

from pdmesh.cache.lru import Lru
from pdmesh.data.staging.free_runs import FreeRuns

SPARE_FRACTION = 64  # this fraction of a pool is kept free, if the cache has that much to give
MAX_BATCH = 256  # the most blocks that one call evicts beyond its own need


class BlockAllocator:
    """The allocator of a pool's blocks, with reference counts and an index of cached prefixes.

    A block is free, cached or held, by one holder or several. free + cached + held = total, always.

    A committed block can be matched while it is held, and is cached when its last holder lets go. The
    block that has been cached the longest is evicted first. Holders hold whole prefixes and release them
    tail first, so no block outlives its parent.

    Blocks are handed out in runs of neighbours, which a transfer merges into single pieces. A full cache
    would leave no choice of blocks, and in time scatter them all. So it is evicted a little ahead of need:
    the spare blocks join into runs. Prompts get the longest, and a lone block comes from the shortest.
    """

    def __init__(self, total: int, on_evict: Callable[[list[bytes]], None] = lambda hashes: None) -> None:
        self.total = total
        self._on_evict = on_evict
        self.free = total
        self._runs = FreeRuns(range(total))
        self._spare = total // SPARE_FRACTION
        self._cached = Lru()  # those with a hash and no holder
        # The tables grow with use, so that the planner can simulate a vast pool at no cost.
        self._holders: list[int] = []
        self._hashes: list[bytes | None] = [None]  # `match` looks one block ahead
        self._index: dict[bytes, int] = {}
        # Further blocks with an indexed hash, computed side by side. They and the indexed one are all
        # held, and only the last to be released is kept.
        self._duplicates: dict[bytes, set[int]] = {}

    @property
    def cached(self) -> int:
        return self._cached.count

    @property
    def held(self) -> int:
        return self.total - self.available

    @property
    def available(self) -> int:
        """How many blocks `allocate` could give."""
        return self.free + self._cached.count

    def hashes(self) -> list[bytes]:
        """Every hash that can be matched."""
        return list(self._index)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks with these hashes, up to the first miss. `share` them before the next `allocate`."""
        blocks = []
        known = self._hashes
        neighbour = 0
        for digest in hashes:
            # A prompt's blocks are mostly neighbours, and in a large pool the index is slow to reach.
            block = neighbour if known[neighbour] == digest else self._index.get(digest)
            if block is None:
                break
            blocks.append(block)
            neighbour = block + 1
        return blocks

    def unheld(self, blocks: Iterable[int]) -> int:
        """By how much sharing these blocks would lower `available`."""
        return [self._holders[block] for block in blocks].count(0)

    def allocate(self, count: int) -> list[int]:
        """Blocks for one holder: in as few runs as can be, and ascending. They may contain any bytes."""
        if count > self.available:
            raise ValueError(f"{count} blocks were asked for, and {self.available} are available")
        if not count:
            return []
        shortfall = count + self._spare - self.free
        if shortfall > 0 and self.cached:
            self._evict(min(min(shortfall, count) + min(self._spare, MAX_BATCH), self.cached))
        blocks: list[int] = []
        while len(blocks) < count:
            blocks += self._runs.take(min(count - len(blocks), self._runs.longest))
        blocks.sort()
        self.free -= count
        self._grow_tables(blocks[-1] + 1)
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def commit(self, block: int, digest: bytes) -> bool:
        """Record that a held block has this hash's KV, and is now read-only. True if the hash is new."""
        self._check_held([block])
        self._hashes[block] = digest
        other = self._index.get(digest)
        if other is not None and self._holders[other]:
            if other != block:
                self._duplicates.setdefault(digest, set()).add(block)
            return False
        self._index[digest] = block
        if other is not None:
            self._cached.remove([other])
            self._discard(other)
        return other is None

    def share(self, blocks: Sequence[int]) -> None:
        """Add a holder to each held or cached block. Nobody may write to a shared block."""
        holders, hashes = self._holders, self._hashes
        self._check_held([block for block in blocks if hashes[block] is None])
        self._cached.remove([block for block in blocks if not holders[block]])
        for block in blocks:
            holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """Take one holder from each block, tail first."""
        self._check_held(blocks)
        holders, hashes = self._holders, self._hashes
        kept, freed = [], []
        for block in reversed(blocks):
            holders[block] -= 1
            if holders[block]:
                continue
            digest = hashes[block]
            if digest is None:
                freed.append(block)
            elif self._duplicates and digest in self._duplicates:
                self._drop_duplicate(block, digest)
            else:
                kept.append(block)
        self._cached.add(kept)
        self._give_back(freed)

    def _grow_tables(self, length: int) -> None:
        if (count := length - len(self._holders)) > 0:
            self._holders += [0] * count
            self._hashes += [None] * count
            self._cached.grow(count)

    def _give_back(self, blocks: list[int]) -> None:
        self.free += len(blocks)
        blocks.sort()
        start = 0
        for stop, block in enumerate(blocks, 1):
            if stop == len(blocks) or blocks[stop] != block + 1:
                self._runs.give_back(range(blocks[start], block + 1))
                start = stop

    def _evict(self, count: int) -> None:
        blocks = self._cached.pop_oldest(count)
        hashes = [digest for block in blocks if (digest := self._hashes[block]) is not None]
        for block, digest in zip(blocks, hashes, strict=True):
            del self._index[digest]
            self._hashes[block] = None
        self._give_back(blocks)
        self._on_evict(hashes)

    def _drop_duplicate(self, block: int, digest: bytes) -> None:
        """Free a block whose KV another held block has too, and leave that one in the index."""
        duplicates = self._duplicates[digest]
        if block in duplicates:
            duplicates.remove(block)
        else:
            self._index[digest] = duplicates.pop()
        if not duplicates:
            del self._duplicates[digest]
        self._discard(block)

    def _discard(self, block: int) -> None:
        self._hashes[block] = None
        self._give_back([block])

    def _check_held(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._holders[block]:
                raise ValueError(f"block {block} is not held")
