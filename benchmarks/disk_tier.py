"""How long the disk tier takes to open, and to write its first block, with 100,000 blocks in its folder."""

import hashlib
import statistics
import tempfile
import time

from pdmesh import KVLayout, KVPool
from pdmesh.cache.tiers.stack import Tiers
from pdmesh.config.schema import CacheConfig

LAYOUT = KVLayout(layers=2, kv_heads=1, head_dim=16)  # opening reads no file, so their size does not matter
CHAIN = 1000


def chain(number: int) -> list[bytes]:
    return [hashlib.sha256(b"%d %d" % (number, position)).digest() for position in range(CHAIN)]


def save(tiers: Tiers, hashes: list[bytes]) -> None:
    tiers.save(hashes, range(len(hashes))).result()
    while any(writer.backlog for writer in tiers._writers):
        time.sleep(0.001)


def open_seconds(blocks: int = 100_000, runs: int = 5) -> list[tuple[float, float]]:
    """For each run: the time to open, and the time of the first write, which counts the folder."""
    pool, times = KVPool(LAYOUT, CHAIN), []
    with tempfile.TemporaryDirectory() as folder:
        config = CacheConfig(disk_path=folder)
        tiers = Tiers.open(config, pool, lambda *_: None)
        for number in range(blocks // CHAIN):
            save(tiers, chain(number))
        tiers.close()
        for run in range(runs):
            began = time.perf_counter()
            tiers = Tiers.open(config, pool, lambda *_: None)
            opened = time.perf_counter()
            assert tiers.stats()["disk"].blocks == blocks + run
            save(tiers, chain(-1 - run)[:1])
            times.append((opened - began, time.perf_counter() - opened))
            prefetch = tiers.prefetch(chain(run)[:10])
            prefetch.done.result()
            assert prefetch.take() == 10
            prefetch.close()
            tiers.close()
    return times


def main() -> None:
    runs = open_seconds()
    for name, times in zip(("open", "first write"), zip(*runs, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
