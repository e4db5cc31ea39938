"""Admission: the choice of which waiting sequences get a row and blocks, and when.

Sequences are admitted in order of arrival. Each gets blocks for all the tokens that it has, cached ones
first. Two kinds of waiting are outside the queue, and hold nobody up: for the tiers to look for a prefix
(PREFETCHING), and for a running sequence, perhaps a sibling, that is already getting it (FOLLOWING).
"""

from collections.abc import Callable

from pdmesh.engine.scheduler.prefix_cache import PrefixCache
from pdmesh.engine.scheduler.queues import SequenceQueues
from pdmesh.engine.scheduler.rows import Rows
from pdmesh.engine.scheduler.sequence import Sequence, SequenceStatus

# Admission leaves room for each choice to grow by this many tokens, or to its end if that is nearer.
# Most answers stop far short of max_tokens, so leaving room for all of that would idle the pool.
LOOKAHEAD = 256


class Admission:
    """The part of a scheduler that moves sequences from WAITING to RUNNING, and calls `on_admit` for each."""

    def __init__(
        self, queues: SequenceQueues, cache: PrefixCache, rows: Rows, on_admit: Callable[[Sequence], None]
    ) -> None:
        self._queues = queues
        self._cache = cache
        self._rows = rows
        self._on_admit = on_admit
        self._lookahead_blocks = cache.blocks_for(LOOKAHEAD)

    def admit(self) -> None:
        """Admit from the front of the queue, until a sequence does not fit."""
        queues = self._queues
        if queues.following:
            self._requeue_followers()
        promised = None  # the running sequences' headroom: a sum over all of them, so it is made only once
        while queues.waiting and self._rows.free:
            sequence = next(iter(queues.waiting))
            shared = self._reusable_blocks(sequence)
            if awaited := self._awaited(sequence, len(shared)):
                queues.follow(sequence, *awaited)
                continue
            allocator = self._cache.allocator
            length = self._cache.blocks_for(len(sequence.tokens))
            needed = length - len(shared) + allocator.unheld(shared)
            if needed > allocator.available:
                return
            if promised is None:
                promised = sum(self._headroom(each, len(each.blocks)) for each in queues.running)
            headroom = self._headroom(sequence, length)
            if queues.running and needed + promised + headroom > allocator.available:
                return
            if len(shared) < sequence.prefetched.start and not sequence.refetched:
                self._refetch(sequence)
            else:
                self._allocate(sequence, shared, length)
                promised += headroom

    def _requeue_followers(self) -> None:
        """Return to the front, in their order, those whose block is in the pool or not to be waited for."""
        for sequence, (producer, block) in reversed(list(self._queues.following.items())):
            is_cached = self._cache.allocator.match(sequence.hashes[block : block + 1])
            if is_cached or not sequence.may_follow(producer, block):
                self._queues.enqueue(sequence, front=True)

    def _refetch(self, sequence: Sequence) -> None:
        """Ask the tiers again, since blocks that the pool had when the sequence came have been evicted."""
        sequence.refetched = True
        if self._cache.prefetch(sequence):
            self._queues.move(sequence, SequenceStatus.PREFETCHING)

    def _allocate(self, sequence: Sequence, shared: list[int], length: int) -> None:
        self._queues.move(sequence, SequenceStatus.RUNNING)
        sequence.row = self._rows.take()
        self._cache.allocate(sequence, shared, length)
        self._on_admit(sequence)

    def _reusable_blocks(self, sequence: Sequence) -> list[int]:
        """Full blocks that already hold the start of the sequence, in the cache or in a sibling."""
        prompt_blocks = sequence.request.prompt_length // self._cache.block_size
        cached = self._cache.match(sequence)
        if len(cached) < prompt_blocks:
            for sibling in sequence.request.sequences:
                if sibling.committed >= prompt_blocks:
                    return sibling.blocks[:prompt_blocks]
        return cached

    def _awaited(self, sequence: Sequence, reusable: int) -> tuple[Sequence, int] | None:
        """The running sequence that this one had better wait for, and the position of the block."""
        prompt_blocks = sequence.request.prompt_length // self._cache.block_size
        if reusable < prompt_blocks:
            for sibling in sequence.request.sequences:
                if sibling.blocks:
                    return sibling, prompt_blocks - 1
        producer = self._cache.find_producer(sequence, reusable, self._queues.running)
        return (producer, reusable) if producer else None

    def _headroom(self, sequence: Sequence, blocks: int) -> int:
        """The blocks to leave free for a sequence that has this many, and for the forks still to come."""
        request = sequence.request
        to_end = self._cache.blocks_for(request.kv_length) - blocks
        per_choice = min(self._lookahead_blocks, to_end)
        if len(sequence.tokens) > request.prompt_length:
            return max(per_choice, 0)
        resumed = sum(len(ids) for index, ids in request.resumed.items() if index not in request.stopped)
        choices = request.sampling.n - len(request.stopped)
        return min(per_choice * choices + self._cache.blocks_for(resumed), to_end * choices)
