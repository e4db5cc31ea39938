"""A pool's tiers, as the engine sees them."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Self

from pdmesh.cache.tiers.arena import Arena
from pdmesh.cache.tiers.device import CopyChannel
from pdmesh.cache.tiers.disk import DiskTier
from pdmesh.cache.tiers.host import HostTier
from pdmesh.cache.tiers.prefetch import Prefetch, PrefetchTimer, TierReader
from pdmesh.cache.tiers.store import StoreTier
from pdmesh.cache.tiers.tier import BlockMove, OnEvent, Tier, TierStats
from pdmesh.config.schema import CacheConfig
from pdmesh.data.pool import KVPool
from pdmesh.threads import Executor, shared_future

CLOSE_SECONDS = 3.0
MAX_QUEUED_JOBS = 4096  # for each tier that can block, in each direction


class Tiers:
    """The stack of tiers below one pool, which saves blocks to all of them and prefetches from the nearest.

    Every method but `open` and `close` returns at once, on any thread. On a GPU their copies wait for no
    kernel: those that used the blocks must have ended.

    `on_event` and the futures' callbacks run on any thread. `on_event` runs under a lock, which keeps
    events in order: it must not block, nor call back.
    """

    def __init__(self, pool: KVPool, arena: Arena, tiers: Sequence[Tier], prefetch_seconds: float) -> None:
        self.arena = arena
        self._tiers = tiers
        self._host = next((tier for tier in tiers if isinstance(tier, HostTier)), None)
        self._saves = CopyChannel(pool, arena)
        self._loads = CopyChannel(pool, arena)
        blocking_tiers = [tier for tier in tiers if tier is not self._host]
        # Each has its share of the arena, so those that hang leave one share to the rest.
        self._writers = [
            _TierWriter(tier, arena, arena.slots // (len(blocking_tiers) + 1)) for tier in blocking_tiers
        ]
        self._readers = {
            tier: Executor(f"{tier.name}-read", max_queued=MAX_QUEUED_JOBS, stall_timeout=prefetch_seconds)
            for tier in blocking_tiers
        }
        self._tier_readers: list[TierReader] = [(tier, self._readers.get(tier)) for tier in tiers]
        self._timer = PrefetchTimer(prefetch_seconds)

    @classmethod
    def open(cls, config: CacheConfig, pool: KVPool, on_event: OnEvent) -> Self | None:
        """The tiers that `config` asks for, or None if it asks for none."""
        has_blocking_tier = config.disk_path is not None or config.store_url is not None
        if not has_blocking_tier and not config.host_blocks:
            return None
        size = pool.layout.block_bytes
        # No prefix is longer than the pool: room for one to be read, and one to be written to each tier.
        transit_slots = (
            max(3, min(int(config.buffer_mib * 2**20) // size, 3 * pool.blocks)) if has_blocking_tier else 0
        )
        arena = Arena(config.host_blocks + transit_slots, size, pool.device)
        tiers: list[Tier] = []
        if config.host_blocks:
            tiers.append(HostTier(arena, config.host_blocks, on_event))
        if config.disk_path is not None:
            tiers.append(DiskTier(arena, config.disk_path, int(config.disk_gib * 2**30), on_event))
        if config.store_url is not None:
            tiers.append(StoreTier(arena, config.store_url, config.store_ttl_seconds))
        return cls(pool, arena, tiers, config.prefetch_seconds)

    def save(self, hashes: Sequence[bytes], blocks: Sequence[int]) -> Future[None]:
        """Write a chain, head first, to every tier that lacks it.

        The future ends, never with an error, once the pool's blocks are no longer read.
        """
        chain = dict(zip(hashes, blocks, strict=True))
        released = shared_future()
        try:
            copied = self._saves.copier.submit(partial(self._save, chain))
        except RuntimeError:  # closed
            released.set_result(None)
            return released

        def end(copied: Future[None]) -> None:
            error = copied.exception()
            if error:
                self._tiers[0].record_failure(error)
            released.set_result(None)

        copied.add_done_callback(end)
        return released

    def prefetch(self, hashes: Sequence[bytes]) -> Prefetch:
        """Start to bring a chain's leading blocks to host memory. The caller closes the result."""
        prefetch = Prefetch(hashes, self._tier_readers, self._host, self.arena, self._loads)
        self._timer.watch(prefetch)
        return prefetch

    def stats(self) -> dict[str, TierStats]:
        return {tier.name: tier.stats() for tier in self._tiers}

    def close(self) -> None:
        """Stop, and touch the pool no more. Queued writes get a few seconds to end."""
        self._timer.close()
        self._saves.copier.close()
        self._loads.copier.close()
        deadline = time.monotonic() + CLOSE_SECONDS
        for writer in self._writers:
            writer.executor.close(deadline - time.monotonic())
        for executor in self._readers.values():
            executor.close(deadline - time.monotonic())
        for tier in self._tiers:
            tier.close()

    def _save(self, chain: dict[bytes, int]) -> None:
        slots = self._host.hold(list(chain)) if self._host else {}
        try:
            missing = [key for key in chain if key not in slots]
            fresh = dict(zip(missing, self.arena.take(len(missing)), strict=False))
            slots |= fresh
            self._saves.save([chain[key] for key in fresh], list(fresh.values()))
            moves = [BlockMove("device", key, slots[key]) for key in chain if key in slots]
            for tier in self._tiers:
                tier.count("dropped", len(chain) - len(moves))
            if self._host:
                self._host.write(moves)
            for writer in self._writers:
                writer.submit(moves)
        finally:
            self.arena.release(slots.values())


class _TierWriter:
    """The queue of a tier that can block. It holds its blocks' slots until they are written."""

    def __init__(self, tier: Tier, arena: Arena, limit: int) -> None:
        self.executor = Executor(f"{tier.name}-write", max_queued=MAX_QUEUED_JOBS)
        self.backlog: Counter[int] = Counter()  # by slot, so that a prefix that chains share counts once
        self._tier = tier
        self._arena = arena
        self._limit = limit
        self._lock = threading.Lock()

    def submit(self, chain: list[BlockMove]) -> None:
        moves = []
        with self._lock:
            for move in chain:
                if move.slot not in self.backlog and len(self.backlog) == self._limit:
                    break
                self.backlog[move.slot] += 1
                moves.append(move)
        self._arena.hold(move.slot for move in moves)
        if moves and not self.executor.try_submit(partial(self._write, moves)):
            self._release(moves)
            moves = []
        self._tier.count("dropped", len(chain) - len(moves))

    def _write(self, moves: list[BlockMove]) -> None:
        try:
            self._tier.write(moves)
        except Exception as error:
            self._tier.record_failure(error)
        finally:
            self._release(moves)

    def _release(self, moves: list[BlockMove]) -> None:
        self._arena.release(move.slot for move in moves)
        with self._lock:
            for move in moves:
                self.backlog[move.slot] -= 1
                if not self.backlog[move.slot]:
                    del self.backlog[move.slot]
