"""What every tier is, and the records that pass between them."""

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
    """One block on its way. Every move passes through a slot of the arena, which its owner holds."""

    source: Medium
    destination: Medium
    hash: bytes
    direction: Literal["save", "load"]
    slot: int


class TierStats(NamedTuple):
    blocks: int
    hits: int  # blocks found
    misses: int  # look-ups that ended at a block that it lacked
    errors: int
    dropped: int  # blocks not written, for want of room or time


class Tier(ABC):
    """Blocks by hash. One thread may read while another writes.

    Both calls take a chain, head first. A block is of no use without those before it, so both count as a
    use of the head after the tail. Both may block, and may raise: to the caller that is a miss.
    """

    name: Medium

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._counting = threading.Lock()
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
        with self._counting:
            self._counts[what] += number

    def failed(self, reason: object) -> None:
        """Every fault is counted, but a tier that stays broken does not flood the log."""
        self.count("errors")
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + WARN_SECONDS
            log.warning("the cache's %s tier failed, which counts as a miss: %r", self.name, str(reason))

    def stats(self) -> TierStats:
        return TierStats(self.blocks, *(self._counts[what] for what in TierStats._fields[1:]))

    def _loaded(self, key: bytes, slot: int) -> BlockMove:
        return BlockMove(self.name, "device", key, "load", slot)


def batches(count: int, block_bytes: int) -> list[slice]:
    """Large enough to pay for a round trip or a lock, and small enough to stay in the CPU's cache."""
    step = max(1, min(256, BATCH_BYTES // block_bytes))
    return [slice(start, start + step) for start in range(0, count, step)]
