"""A pool with its tiers, and blocks whose contents follow from their hashes."""

import hashlib
import threading
import time

import numpy as np
import torch

from pdmesh import KVPool
from pdmesh.cache.tiers import record
from pdmesh.cache.tiers.folder import footprint
from pdmesh.cache.tiers.stack import Tiers
from pdmesh.config.schema import CacheConfig
from tests.pools import LAYOUT, contents

FILE_BYTES = footprint(record.HEADER_BYTES + LAYOUT.block_bytes)


def chain(name, count):
    return [hashlib.sha256(f"{name} {position}".encode()).digest() for position in range(count)]


def kv(key, layout=LAYOUT):
    return hashlib.shake_128(key).digest(layout.block_bytes)


def gib(blocks):
    return blocks * FILE_BYTES / 2**30


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


def writing(tiers):
    """Whether blocks that have left the pool are still on their way to the disk or the store."""
    return any(writer.backlog for writer in tiers._writers)


def slot_references(tiers):
    """Over all slots of the arena. When nothing moves, there is one for each block of the host tier."""
    with tiers.arena.lock:
        return sum(tiers.arena.holders(slot) for slot in range(tiers.arena.slots))


class Rig:
    """Saves from the top of the pool downwards, and loads into its bottom."""

    def __init__(self, layout=LAYOUT, blocks=64, **settings):
        self.pool = KVPool(layout, blocks)
        self.announced = {"host": set(), "disk": set()}
        self.out_of_order = []
        self.tiers = Tiers.open(CacheConfig(**{"prefetch_seconds": 60, **settings}), self.pool, self._event)

    def _event(self, medium, stored, removed):
        known = self.announced[medium]
        self.out_of_order += [*known.intersection(stored), *set(removed).difference(known)]
        known.update(stored)
        known.difference_update(removed)

    def tier(self, name):
        return next(tier for tier in self.tiers._tiers if tier.name == name)

    def stats(self, name):
        return self.tiers.stats()[name]

    def compute(self, hashes):
        layout = self.pool.layout
        blocks = [self.pool.blocks - 1 - position for position in range(len(hashes))]
        for key, block in zip(hashes, blocks, strict=True):
            pages = np.frombuffer(kv(key, layout), np.uint8).reshape(layout.layers, -1)
            for layer, page in enumerate(pages):
                self.pool.layer(layer)[block].view(torch.uint8).numpy().reshape(-1)[:] = page
        return blocks

    def save(self, hashes, *, wait=True):
        self.tiers.save(hashes, self.compute(hashes)).result(60)
        self.scrub()
        if wait:
            wait_for(lambda: not writing(self.tiers))

    def scrub(self):
        for layer in range(self.pool.layout.layers):
            self.pool.layer(layer).zero_()

    def holds(self, hashes, blocks):
        found = contents(self.pool, blocks).transpose(0, 1).contiguous().numpy().tobytes()
        return found == b"".join(kv(key, self.pool.layout) for key in hashes)

    def fetch(self, hashes):
        """How many blocks the tiers give. Every byte of them is checked."""
        prefetch = self.tiers.prefetch(hashes)
        try:
            prefetch.done.result(60)
            count = prefetch.take()
            prefetch.load(0, range(count)).done.result(60)
        finally:
            prefetch.close()
        assert not count or self.holds(hashes[:count], range(count))
        return count

    def close(self):
        if self.tiers:
            stats = self.tiers.stats()
            self.tiers.close()
            assert slot_references(self.tiers) == 0
            assert not self.out_of_order
            assert "host" not in stats or stats["host"].blocks == len(self.announced["host"])
        self.tiers = None


class Gate:
    """Stops calls of a method, after the first few, until it is opened."""

    def __init__(self, owner, method, after=0):
        self.reached, self.opened = threading.Event(), threading.Event()
        call, free = getattr(owner, method), iter(range(after))

        def gated(*arguments):
            if next(free, None) is None:
                self.reached.set()
                assert self.opened.wait(60)
            return call(*arguments)

        setattr(owner, method, gated)
