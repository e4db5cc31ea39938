"""The scheduler's prefix cache: what a sequence can reuse, and what it leaves for others. No I/O."""

from collections.abc import Callable, Iterable
from itertools import groupby, islice
from typing import Protocol

from pdmesh.cache.allocator import BlockAllocator
from pdmesh.cache.events import POOL, Event, Removed, Stored
from pdmesh.engine.scheduler.sequence import Sequence


class OffloadBackend(Protocol):
    """The tiers, as a scheduler needs them. Each call returns at once, and is answered later."""

    def prefetch(self, sequence: Sequence, hashes: list[bytes]) -> None:
        """Gather these, in place of any gathered before. Answered by `Scheduler.prefetched`."""

    def load(self, sequence: Sequence, start: int, blocks: list[int]) -> None:
        """Copy what was gathered, from position `start` on, and let go. Answered by `Scheduler.loaded`."""

    def drop(self, sequence: Sequence) -> None:
        """Let go of whatever was gathered. A prefetch that is still going is not answered."""

    def save(self, hashes: list[bytes], blocks: list[int]) -> None:
        """Write these through. Answered by `Scheduler.saved`."""


class PrefixCache:
    def __init__(self, blocks: int, block_size: int) -> None:
        self.allocator = BlockAllocator(blocks, self._evicted)
        self.copier: OffloadBackend | None = None
        self.on_event: Callable[[list[Event]], None] | None = None
        self.copies = 0  # loads and saves that have not ended
        self._block_size = block_size

    def match(self, sequence: Sequence) -> list[int]:
        """The pool's blocks for the start of the sequence. They leave at least a token to compute."""
        sequence.hash(self._block_size)
        return self.allocator.match(islice(sequence.hashes, self._most(sequence)))

    def leader(self, sequence: Sequence, have: int, others: Iterable[Sequence]) -> Sequence | None:
        """One of `others` that is computing or loading the block after the `have` that were matched."""
        if have >= min(self._most(sequence), len(sequence.hashes)):
            return None
        wanted = sequence.hashes[have : have + 1]
        return next(
            (each for each in others if each.making(have) and each.hashes[have : have + 1] == wanted), None
        )

    def prefetch(self, sequence: Sequence) -> None:
        """Ask the tiers for what the pool lacks."""
        if not self.copier:
            return
        have = len(self.match(sequence))
        sequence.fetched = range(have, have)
        if wanted := sequence.hashes[have : self._most(sequence)]:
            sequence.fetching = True
            self.copier.prefetch(sequence, wanted)

    def give(self, sequence: Sequence, shared: list[int], length: int) -> None:
        """Give the sequence `length` blocks that begin with `shared`, and load what the tiers add to them."""
        self.allocator.share(shared)
        sequence.blocks = shared + self.allocator.allocate(length - len(shared))
        have = sequence.committed = len(shared)
        if self.copier and have in sequence.fetched:
            start, end = have - sequence.fetched.start, sequence.fetched.stop
            self.copier.load(sequence, start, sequence.blocks[have:end])
            self.copies += 1
            sequence.loading, have = True, end
        elif self.copier:
            self.copier.drop(sequence)
        sequence.fetched = range(0)
        sequence.computed = have * self._block_size

    def loaded(self, sequence: Sequence, intact: bool) -> None:
        self.copies -= 1
        sequence.loading = False
        if intact:
            self.commit(sequence)
        else:
            sequence.computed = sequence.committed * self._block_size

    def commit(self, sequence: Sequence) -> None:
        """Let others match the sequence's full blocks. During a load, `computed` is only a promise."""
        size, start = self._block_size, sequence.committed
        if sequence.loading:
            return
        sequence.committed = sequence.computed // size
        sequence.hash(size)
        hashes = sequence.hashes
        end = min(sequence.committed, len(hashes))
        news = [self.allocator.commit(sequence.blocks[at], hashes[at]) for at in range(start, end)]
        if not self.on_event:
            return
        for new, run in groupby(news):
            end = start + len(list(run))
            if new:
                tokens = sequence.tokens[start * size : end * size].tolist() if sequence.request.root else []
                self.on_event([Stored(hashes[start:end], hashes[start - 1] if start else None, tokens, POOL)])
            start = end

    def retire(self, sequence: Sequence) -> None:
        """The sequence has ended. What it committed gains a holder until the tiers have read it."""
        if not self.copier:
            return
        self.copier.drop(sequence)
        if hashes := sequence.hashes[: sequence.committed]:
            blocks = sequence.blocks[: len(hashes)]
            self.allocator.share(blocks)
            self.copies += 1
            self.copier.save(hashes, blocks)

    def _most(self, sequence: Sequence) -> int:
        return (len(sequence.tokens) - 1) // self._block_size

    def _evicted(self, hashes: list[bytes]) -> None:
        if self.on_event:
            self.on_event([Removed(hashes, POOL)])
