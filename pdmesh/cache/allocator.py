"""Block numbers, their reference counts and their hashes. It touches no memory and does no I/O."""

from collections.abc import Callable, Iterable, Sequence

from pdmesh.cache.lru import Lru


class BlockAllocator:
    """A block is free, cached or held, by one holder or several. free + cached + held = total, always.

    A committed block can be matched while it is held, and is cached when its last holder lets go. The
    block that has been cached the longest is evicted first. Holders hold whole prefixes and release them
    tail first, so no block outlives its parent.
    """

    def __init__(self, total: int, on_evict: Callable[[list[bytes]], None] = lambda hashes: None) -> None:
        self.total = total
        self._on_evict = on_evict
        # A stack: the last blocks freed are reused first and in their old order, so that little
        # memory is touched and neighbours stay neighbours, which a transfer merges into one range.
        self._free: list[int] = []
        self._unused = total  # free too. The tables grow with use, so a plan's vast pool costs nothing
        self._cached = Lru()  # those with a hash and no holder
        self._holders: list[int] = []
        self._hashes: list[bytes | None] = [None]  # `match` looks one block ahead
        self._index: dict[bytes, int] = {}
        # Further blocks with an indexed hash, computed side by side. They and the indexed one are all
        # held, and only the last to be released is kept.
        self._twins: dict[bytes, set[int]] = {}

    @property
    def free(self) -> int:
        return len(self._free) + self._unused

    @property
    def cached(self) -> int:
        return self._cached.count

    @property
    def held(self) -> int:
        return self.total - self.available

    @property
    def available(self) -> int:
        """How many blocks `allocate` could give."""
        return len(self._free) + self._unused + self._cached.count

    def hashes(self) -> list[bytes]:
        """All that can be matched."""
        return list(self._index)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks with these hashes, up to the first miss. `share` them before the next `allocate`."""
        blocks, known, neighbour = [], self._hashes, 0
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
        """Blocks for one holder: free ones, or else evicted ones. They may contain any bytes."""
        if count > self.available:
            raise ValueError(f"{count} blocks were asked for, and {self.available} are available")
        blocks = [self._free.pop() for _ in range(min(count, len(self._free)))]
        if first_use := min(count - len(blocks), self._unused):
            blocks += self._use(first_use)
        if len(blocks) < count:
            blocks += self._evict(count - len(blocks))
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def commit(self, block: int, digest: bytes) -> bool:
        """A held block has this hash's KV, and is never written again. True if the hash is new here."""
        self._check_held([block])
        self._hashes[block] = digest
        other = self._index.get(digest)
        if other is not None and self._holders[other]:
            if other != block:
                self._twins.setdefault(digest, set()).add(block)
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
        holders, hashes, kept = self._holders, self._hashes, []
        for block in reversed(blocks):
            holders[block] -= 1
            if holders[block]:
                continue
            if (digest := hashes[block]) is None:
                self._free.append(block)
            elif self._twins and digest in self._twins:
                self._leave_to_twin(block, digest)
            else:
                kept.append(block)
        self._cached.add(kept)

    def _use(self, count: int) -> range:
        self._unused -= count
        self._holders += [0] * count
        self._hashes += [None] * count
        self._cached.grow(count)
        return range(len(self._holders) - count, len(self._holders))

    def _evict(self, count: int) -> list[int]:
        blocks = self._cached.pop_oldest(count)
        hashes = [digest for block in blocks if (digest := self._hashes[block]) is not None]
        for block, digest in zip(blocks, hashes, strict=True):
            del self._index[digest]
            self._hashes[block] = None
        self._on_evict(hashes)
        return sorted(blocks)  # they left tail first, and neighbours must ascend to be merged

    def _leave_to_twin(self, block: int, digest: bytes) -> None:
        twins = self._twins[digest]
        if block in twins:
            twins.remove(block)
        else:
            self._index[digest] = twins.pop()
        if not twins:
            del self._twins[digest]
        self._discard(block)

    def _discard(self, block: int) -> None:
        self._hashes[block] = None
        self._free.append(block)

    def _check_held(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._holders[block]:
                raise ValueError(f"block {block} is not held")
