"""The scheduler's queues, and the one place where a sequence's status changes."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Any

from pdmesh.engine.scheduler.sequence import TRANSITIONS, Sequence, SequenceStatus


class SequenceQueues:
    """Every unfinished sequence, filed by its status. Others read the queues, but only `move` changes them.

    Dictionaries serve as ordered sets, so that a sequence leaves the middle of a queue in constant time.
    """

    def __init__(self) -> None:
        self.new: dict[Sequence, None] = {}  # NEW and PREFETCHING
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        # For each: the sequence that it waits for, and the position of the block that it needs next.
        self.following: dict[Sequence, tuple[Sequence, int]] = {}
        self.running: dict[Sequence, None] = {}  # all that hold blocks, so FINISHING too; oldest first
        self.finishing: dict[Sequence, None] = {}
        self._queue_of: dict[SequenceStatus, dict[Sequence, Any]] = {
            SequenceStatus.NEW: self.new,
            SequenceStatus.PREFETCHING: self.new,
            SequenceStatus.WAITING: self.waiting,
            SequenceStatus.FOLLOWING: self.following,
            SequenceStatus.RUNNING: self.running,
            SequenceStatus.FINISHING: self.finishing,
        }

    def __iter__(self) -> Iterator[Sequence]:
        return chain(self.new, self.waiting, self.following, self.running)

    @property
    def unallocated(self) -> int:
        """How many sequences hold no blocks."""
        return len(self.new) + len(self.waiting) + len(self.following)

    @property
    def not_started(self) -> int:
        """How many sequences wait: for blocks, or with blocks for their first step or their hand-off."""
        return self.unallocated + sum(not each.request.started for each in self.running)

    def add(self, sequence: Sequence) -> None:
        """File a sequence that has just been created."""
        self.new[sequence] = None

    def move(self, sequence: Sequence, status: SequenceStatus) -> None:
        """Change the sequence's status, and put it at the back of that status's queue."""
        before = sequence.status
        if status not in TRANSITIONS[before]:
            raise RuntimeError(f"a sequence cannot go from {before.name} to {status.name}")
        sequence.status = status
        if status is not SequenceStatus.FINISHING:  # which keeps its blocks, and its place in `running`
            del self._queue_of[before][sequence]
        if before is SequenceStatus.FINISHING:
            del self.running[sequence]
        if status is not SequenceStatus.FINISHED:
            self._queue_of[status][sequence] = None

    def enqueue(self, sequence: Sequence, *, front: bool) -> None:
        """Move the sequence to WAITING, at either end of the queue."""
        self.move(sequence, SequenceStatus.WAITING)
        if front:
            self.waiting.move_to_end(sequence, last=False)

    def follow(self, sequence: Sequence, producer: Sequence, block: int) -> None:
        """Move the sequence to FOLLOWING, until `producer` commits its block at this position."""
        self.move(sequence, SequenceStatus.FOLLOWING)
        self.following[sequence] = producer, block
