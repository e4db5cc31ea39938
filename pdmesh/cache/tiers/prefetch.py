"""Prefetches, which bring a prompt's blocks to host memory while its request waits."""

import contextlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial

from pdmesh.cache.tiers.arena import Arena
from pdmesh.cache.tiers.device import CopyChannel, PoolLoad
from pdmesh.cache.tiers.host import HostTier
from pdmesh.cache.tiers.tier import BlockMove, Tier
from pdmesh.errors import InvalidRequest
from pdmesh.threads import Executor, shared_future

TierReader = tuple[Tier, Executor | None]  # a tier, and the thread that reads it if it can block


class Prefetch:
    """The leading blocks of a chain, from whichever tiers have them, the nearest first.

    `done` ends at the first block that no tier has, or when the prefetch is stopped.
    """

    def __init__(
        self,
        hashes: Sequence[bytes],
        tier_readers: Sequence[TierReader],
        host: HostTier | None,
        arena: Arena,
        channel: CopyChannel,
    ) -> None:
        self.done: Future[None] = shared_future()
        self._hashes = list(hashes)
        self._tier_readers = tier_readers
        self._host = host
        self._arena = arena
        self._channel = channel
        self._lock = threading.Lock()
        self._arrived: list[BlockMove] = []
        self._stopped = False
        self._missed: dict[Tier, int] = {}  # the position at which each tier last came up short
        self._reading: Tier | None = None
        self._advance()

    def take(self) -> int:
        """Stop, and say how many blocks have arrived. They stay in host memory until `close`."""
        with self._lock:
            first = not self._stopped
            self._stopped = True
            count = len(self._arrived)
        if first:
            self.done.set_result(None)
        return count

    def load(self, start: int, blocks: Sequence[int]) -> PoolLoad:
        """Copy the chain from position `start` on into these blocks of the pool."""
        with self._lock:
            if not 0 <= start <= len(self._arrived) - len(blocks):
                raise InvalidRequest(
                    f"cannot load {len(blocks)} blocks from position {start}: {len(self._arrived)} are held"
                )
            slots = [move.slot for move in self._arrived[start : start + len(blocks)]]
            return PoolLoad(self._channel, self._arena, slots, list(blocks))

    def close(self) -> None:
        """Stop, and release the slots. A load that has begun goes on."""
        self.take()
        with self._lock:
            arrived, self._arrived = self._arrived, []
        self._arena.release(move.slot for move in arrived)

    def expire(self) -> None:
        """Stop for lack of time, which counts as a failure of the tier that was being read."""
        if self._reading and not self._stopped:
            self._reading.record_failure("a prefetch ran out of time")
        self.take()

    def _advance(self) -> None:
        """Ask the nearest tier that has not yet missed the next block. One tier is asked at a time."""
        while not self._stopped:
            position = len(self._arrived)
            if position >= len(self._hashes):
                break
            untried = (
                (tier, executor)
                for tier, executor in self._tier_readers
                if self._missed.get(tier) != position
            )
            tier, executor = next(untried, (None, None))
            if tier is None:
                break
            self._reading = tier
            if executor is None:
                self._read(tier)
            elif executor.try_submit(partial(self._resume, tier)):
                return
            else:
                tier.record_failure("it is stuck, or too many prefetches wait for it")
                self._missed[tier] = position
        self.take()

    def _resume(self, tier: Tier) -> None:
        """Read a tier that can block, on that tier's thread, and go on to the next."""
        try:
            if self._host:  # a prefetch that was ahead in the queue may have brought the same blocks
                self._read(self._host, again=True)
            self._read(tier)
            self._promote()
        finally:
            self._advance()

    def _read(self, tier: Tier, *, again: bool = False) -> None:
        wanted = self._hashes[len(self._arrived) :]
        if self._stopped or not wanted:
            return
        try:
            with contextlib.closing(tier.read(wanted)) as found:
                for batch in found:
                    if not self._accept(tier, batch):
                        return
        except Exception as error:
            tier.record_failure(error)
        self._missed[tier] = len(self._arrived)
        if len(self._arrived) < len(self._hashes) and not again:
            tier.count("misses")

    def _accept(self, tier: Tier, batch: list[BlockMove]) -> bool:
        with self._lock:
            if not self._stopped:
                self._arrived += batch
                tier.count("hits", len(batch))
                return True
        self._arena.release(move.slot for move in batch)
        return False

    def _promote(self) -> None:
        """Keep in the host tier what came from the others."""
        with self._lock:
            if self._host and any(move.source != "host" for move in self._arrived):
                self._host.write(self._arrived)


class PrefetchTimer:
    """The timer that expires prefetches. All have one timeout, so a single thread waits for each in turn."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._watched: set[Prefetch] = set()
        self._executor = Executor("prefetch-timer")

    def watch(self, prefetch: Prefetch) -> None:
        """Expire `prefetch` unless it ends within the timeout. Once closed, stop it at once."""
        if prefetch.done.done():
            return
        deadline = time.monotonic() + self._timeout
        self._watched.add(prefetch)  # before the job is accepted, so that `close` cannot miss it
        if not self._executor.try_submit(partial(self._expire_at, deadline, prefetch)):
            self._watched.discard(prefetch)
            prefetch.take()

    def close(self) -> None:
        """Stop every prefetch that is still running."""
        self._executor.close(timeout=0)  # only to refuse new ones
        for prefetch in self._watched.copy():
            prefetch.take()
        self._executor.close()

    def _expire_at(self, deadline: float, prefetch: Prefetch) -> None:
        wait([prefetch.done], timeout=max(0, deadline - time.monotonic()))
        self._watched.discard(prefetch)
        prefetch.expire()
