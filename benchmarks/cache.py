"""What the prefix cache saves and what it costs. It exits with 1 if a target is missed.

python -m benchmarks.cache [ttft] [offload] [scale] [--rounds N]

`ttft` and `offload` start a valkey-server or redis-server of their own, on loopback.
"""

import argparse
import asyncio
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import uvloop

import pdmesh
from pdmesh.cache.allocator import BlockAllocator
from pdmesh.cache.hashes import block_hashes
from pdmesh.config.sources import as_config
from pdmesh.request import Sampling, Token

BLOCK, PROMPT = 16, 1024
CHAIN = PROMPT // BLOCK
STREAMS, ANSWER = 4, 64
MODEL = {"model.dtype": "float32", "model.device": "cpu"}


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


@contextmanager
def process(*command):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as child:
        try:
            yield child
        finally:
            child.terminate()


@contextmanager
def disk_and_store():
    if not (server := shutil.which("valkey-server") or shutil.which("redis-server")):
        sys.exit("install valkey-server or redis-server")
    (port,) = free_ports(1)
    with (
        tempfile.TemporaryDirectory() as folder,
        process(server, "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder),
    ):
        yield {"cache.disk_path": folder}, {"cache.store_url": f"redis://127.0.0.1:{port}"}


async def start_node(stack, settings):
    """A daemon whose pool holds one prompt, so that each prompt evicts the one before."""
    http, control, data = free_ports(3)
    ports = {"node.port": http, "node.control_port": control, "node.data_port": data}
    flags = [f"--set={key}={value}" for key, value in (MODEL | ports | settings).items()]
    command = [sys.executable, "-m", "pdmesh", "serve", "--log-level=error", f"--set=cache.blocks={CHAIN}"]
    child = stack.enter_context(process(*command, *flags))
    address = f"127.0.0.1:{control}"
    client = await stack.enter_async_context(pdmesh.Client(address))
    while child.poll() is None:
        with suppress(pdmesh.Error):
            if await client.models():
                return client, address
        await asyncio.sleep(0.5)
    sys.exit("a node did not start")


def drop_from_page_cache(folder):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def ttft(rounds):
    """Each round has a new salt. One node computes the prompt, and the others have never seen it."""
    prompt, times, tokens = random.Random(0).choices(range(100, 40_000), k=PROMPT), defaultdict(list), set()

    async def ask(source, node, salt, peer=None):
        began = time.perf_counter()
        options = {"max_tokens": 1, "temperature": 0, "cache_salt": str(salt), "peer": peer}
        (chunk,) = [chunk async for chunk in node.generate(prompt, **options)]
        times[source].append(time.perf_counter() - began)
        tokens.add(chunk.token_ids[0])
        if chunk.usage.cached_tokens != (0 if source == "cold" else PROMPT - BLOCK) or len(tokens) > 1:
            sys.exit(
                f"{source}: {chunk.usage.cached_tokens} tokens were cached, and the answers are {tokens}"
            )
        await asyncio.sleep(0.5)  # for the writes that follow it

    async with AsyncExitStack() as stack:
        disk, store = stack.enter_context(disk_and_store())
        tiers = [disk | store, disk, store, {"cache.host_blocks": 4 * CHAIN}]
        (owner, address), (on_disk, _), (on_store, _), (on_host, _) = await asyncio.gather(
            *(start_node(stack, each) for each in tiers)
        )
        for salt in range(1 + (rounds or 5)):
            await ask("cold", owner, salt)
            await ask("pool", owner, salt)
            await ask("peer", on_host, salt, peer=address)
            await ask("store", on_store, salt)
            await ask("disk, from the page cache", on_disk, salt)
            if not salt:  # a warm-up
                times.clear()
                continue
            await ask("host", on_host, salt - 1)
            await asyncio.to_thread(drop_from_page_cache, disk["cache.disk_path"])
            await ask("disk", on_disk, salt - 1)

    cold = median(times.pop("cold"))
    print(f"Time to the first token of {PROMPT} tokens: cold {cold * 1e3:.0f} ms (target: 10 times better)")
    for source, each in times.items():
        print(f"  {source}: {median(each) * 1e3:.0f} ms, {cold / median(each):.1f} times better")
    return all(cold >= 10 * median(each) for each in times.values())


async def decode_seconds(engine, draw, length):
    """A decode node at a steady rate: in each stream one request ends and another begins, in turn."""

    async def stream(counts):
        for count in counts:
            prompt = draw.choices(range(100, 40_000), k=length)
            async with engine.submit(prompt, Sampling(max_tokens=1 + count, ignore_eos=True)) as job:
                await job.reserve()  # whatever is in these blocks stands for a hand-off
                async for _ in job.run([Token(100)], loaded=True):
                    pass

    began, turns = time.perf_counter(), range(ANSWER // STREAMS // 2, ANSWER, ANSWER // STREAMS)
    await asyncio.gather(*(stream([turn, ANSWER - turn]) for turn in turns))
    return time.perf_counter() - began


async def offload(rounds, length=256):
    """One engine, whose scheduler has the tiers in every other pass."""
    from pdmesh.engine.engine import Engine

    with disk_and_store() as (disk, store):
        blocks = 2 * STREAMS * (length + ANSWER) // BLOCK
        settings = MODEL | disk | store | {"cache.blocks": blocks, "cache.host_blocks": blocks}
        async with Engine.load(as_config(settings)) as engine:
            cache, draw = engine._scheduler.cache, random.Random(0)
            backend, times = cache.offload, {True: [], False: []}
            for tiered in [True] + [False, True, True, False] * (rounds or 3):
                cache.offload = backend if tiered else None
                times[tiered].append(await decode_seconds(engine, draw, length))
                while engine.stats().held or any(writer.backlog for writer in backend.tiers._writers):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            if any(tier.errors or tier.dropped for tier in engine.tier_stats().values()):
                sys.exit(f"not every block was written: {engine.tier_stats()}")

    rates = [[STREAMS * ANSWER / each for each in passes] for passes in (times[False], times[True][1:])]
    print(f"Decoding {STREAMS} streams, {length} tokens in and {ANSWER} out, tokens/s:")
    for name, each in zip(("without tiers", "with host, disk and store"), rates, strict=True):
        print(f"  {name}: {median(each):.1f} ({min(each):.1f} to {max(each):.1f})")
    loss = 1 - median(rates[1]) / median(rates[0])
    print(f"  {loss:.1%} slower (target: at most 5%)")
    return loss <= 0.05


class FullPool:
    """An allocator whose every block is cached, in chains of one prompt each."""

    def __init__(self, blocks):
        self.allocator, self.draw = BlockAllocator(blocks), random.Random(0)
        self.chains = [self.draw.randbytes(32 * CHAIN) for _ in range(blocks // CHAIN)]
        for chain in self.chains:
            self.miss(chain)

    def hit(self, chain):
        hashes = self.split(chain)
        began = time.perf_counter()
        blocks = self.allocator.match(hashes)
        self.allocator.share(blocks)
        self.allocator.release(blocks)
        return time.perf_counter() - began if len(blocks) == CHAIN else None

    def miss(self, chain):
        hashes = self.split(chain)
        began = time.perf_counter()
        blocks = self.allocator.allocate(CHAIN - len(self.allocator.match(hashes)))
        for block, digest in zip(blocks, hashes, strict=True):
            self.allocator.commit(block, digest)
        self.allocator.release(blocks)
        return time.perf_counter() - began

    def turn(self):
        """Seconds a block: to match any one prompt, and then to evict for a new one and cache it."""
        while not (hit := self.hit(self.chains[at := self.draw.randrange(len(self.chains))])):
            self.chains[at] = self.chains[-1]  # it was evicted
            self.chains.pop()
        self.chains.append(self.draw.randbytes(32 * CHAIN))
        return hit / CHAIN, self.miss(self.chains[-1]) / CHAIN

    @staticmethod
    def split(chain):
        """New objects, as a request's hashes are."""
        return [chain[at : at + 32] for at in range(0, len(chain), 32)]


async def scale(rounds):
    pools, turns = [FullPool(blocks) for blocks in (1024, 1_000_000)], ([], [])
    for _ in range(rounds or 10):
        for pool, each in zip(pools, turns, strict=True):
            each += [pool.turn() for _ in range(500)]
    small, large = ([median(column) for column in zip(*each, strict=True)] for each in turns)
    print("Microseconds a block, with 1,024 and 1,000,000 cached (target: within 2 times):")
    for name, few, many in zip(("matching", "allocating"), small, large, strict=True):
        print(f"  {name}: {few * 1e6:.2f} and {many * 1e6:.2f}, {many / few:.2f} times")
    tokens, began = list(range(2**17)), time.perf_counter()
    hashes = block_hashes(bytes(32), tokens, BLOCK)
    print(f"  hashing, whatever is cached: {(time.perf_counter() - began) / len(hashes) * 1e6:.2f}")
    return all(many <= 2 * few for few, many in zip(small, large, strict=True))


def main():
    parts = {part.__name__: part for part in (ttft, offload, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), default=list(parts))
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    if not parts.keys() >= set(options.parts):
        parser.error(f"the parts are {', '.join(parts)}")
    missed = [name for name in options.parts if not uvloop.run(parts[name](options.rounds))]
    sys.exit(f"Missed a target: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
