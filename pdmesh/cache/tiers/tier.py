"""The interface of a tier, and the records that pass between tiers."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple

log = logging.getLogger(__name__)

BATCH_BYTES = 2 << 20
WARN_SECONDS = 60.0

Medium = Literal["device", "host", "disk", "store"]
OnEvent = Callable[[str, list[bytes], list[bytes]], None]  # the medium, what it gained, what it lost


class BlockMove(NamedTuple):
    """One block on its way to or from a tier, in a slot of the arena that the move's owner holds."""

    source: Medium  # where the slot's bytes came from
    hash: bytes
    slot: int


class TierStats(NamedTuple):
    """One tier's size and counters."""

    blocks: int
    hits: int  # blocks found
    misses: int  # look-ups that ended at a block that it lacked
    errors: int
    dropped: int  # blocks not written, for want of room or time


class Tier(ABC):
    """A store of blocks by hash, outside the pool. One thread may read while another writes.

    Both calls take a chain, head first. A block is of no use without those before it, so both count as a
    use of the head after the tail. Both may block, and may raise: to the caller that is a miss.
    """

    name: Medium

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._counts_lock = threading.Lock()
        self._quiet_until = 0.0

    @abstractmethod
    def write(self, moves: Sequence[BlockMove]) -> None:
        """Keep the blocks that it lacks. None can be read before it is whole."""

    @abstractmethod
    def read(self, hashes: Sequence[bytes]) -> Generator[list[BlockMove], None, None]:
        """The blocks before the first miss, verified, in batches. The caller releases their slots."""

    @property
    @abstractmethod
    def blocks(self) -> int: ...

    @abstractmethod
    def close(self) -> None: ...

    def count(self, what: Literal["hits", "misses", "errors", "dropped"], number: int = 1) -> None:
        with self._counts_lock:
            self._counts[what] += number

    def record_failure(self, reason: object) -> None:
        """Count a fault, and log it at most once in WARN_SECONDS."""
        self.count("errors")
        now = time.monotonic()
        if now >= self._quiet_until:
            self._quiet_until = now + WARN_SECONDS
            log.warning("the cache's %s tier failed, which counts as a miss: %r", self.name, str(reason))

    def stats(self) -> TierStats:
        counts = self._counts
        return TierStats(self.blocks, counts["hits"], counts["misses"], counts["errors"], counts["dropped"])

    def _loaded(self, key: bytes, slot: int) -> BlockMove:
        return BlockMove(self.name, key, slot)


def batches(count: int, block_bytes: int) -> list[slice]:
    """Slices of `count` blocks, each worth a round trip or a lock, and small enough for the CPU's cache."""
    step = max(1, min(256, BATCH_BYTES // block_bytes))
    return [slice(start, start + step) for start in range(0, count, step)]
