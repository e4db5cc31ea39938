"""What the hand-off's parts cost: overlap, staging, unequal TP, checksums, size and the loop's delay."""

import asyncio
import contextlib
import dataclasses
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from multiprocessing.connection import Connection

import numpy as np
import uvloop

import pdmesh
from benchmarks.transfer.contenders import Pdmesh
from benchmarks.transfer.pair import LLAMA, SCATTERED, Contender, End, race
from pdmesh.bench.link.workload import TransferRequest
from pdmesh.config.sources import as_config
from pdmesh.data.pool import memory_of
from pdmesh.engine.engine import Engine
from pdmesh.launch.local import local_mesh
from pdmesh.request import Sampling

ROUNDS = 7
TCP = {"transport": "tcp"}
SIM = {
    "model": {"engine": "sim", "threads": 1},
    "sim": {"layers": 32, "kv_heads": 8, "head_dim": 128, "prefill_time_per_token": 0.25},
    "cache": {"blocks": 272, "prefix_caching": False},  # every round repeats its prompts
    "node": {"port": 0},
    "transfer": TCP,
}


def overlap() -> None:
    """Two sim daemons, 4k tokens at Llama-3-8B's layout, against the same bytes moved after the prefill."""

    async def waits() -> list[float]:
        mesh = local_mesh(
            as_config(SIM | {"log.level": "error"}), prefill=1, decode=1, both=0, progress=lambda *_: None
        )
        async with mesh as router, pdmesh.Client(router.address) as client:
            handoffs = []
            for _ in range(ROUNDS + 1):
                chunks = [chunk async for chunk in client.generate([65] * 4096, max_tokens=2)]
                handoffs.append(chunks[-1].handoff)
        assert {handoff.nbytes for handoff in handoffs} == {LLAMA.nbytes}
        return [handoff.wait_seconds for handoff in handoffs[1:]]

    wait = statistics.median(uvloop.run(waits()))
    whole = race([Contender("tcp", Pdmesh, TCP)], [LLAMA], ROUNDS)["tcp"][LLAMA.name].seconds
    print(f"overlap: {wait * 1000:.1f} ms left of a {whole * 1000:.0f} ms transfer, {wait / whole:.1%}")


def _read_tickets(layout: pdmesh.KVLayout, pipe: Connection) -> None:
    pool = pdmesh.KVPool(layout, 256)
    with pdmesh.SyncConnector(pool, **TCP) as decode:
        while tickets := pipe.recv():
            manifests = map(pdmesh.Manifest.from_bytes, tickets)
            loads = [
                decode.load(manifest, range(32 * n, 32 * n + 32)) for n, manifest in enumerate(manifests)
            ]
            for load in loads:
                load.result()
            pipe.send(memory_of(pool).checksum(np.arange(256), layout.heads))


async def _staged_batch(engine: Engine, mode: str, reader: Connection) -> tuple[float, float, int]:
    """The model thread's seconds in the connector, the prefill's seconds, and a checksum of what arrived."""
    waited = 0.0

    def timed(call):
        def run(**arguments) -> None:
            nonlocal waited
            began = time.perf_counter()
            call(**arguments)
            waited += time.perf_counter() - began

        return run

    async with pdmesh.Connector(engine.pool, force_staging=True, staging=mode, **TCP) as connector:
        engine.after_step = timed(connector.flush)
        for _ in ("touches the staging pool", "counts"):
            async with contextlib.AsyncExitStack() as stack:
                prompts = [[65 + number] * 512 for number in range(8)]
                jobs = [
                    await stack.enter_async_context(engine.submit(p, Sampling(), prefill_only=True))
                    for p in prompts
                ]
                leases = [await connector.offer(await job.reserve(), ready=False) for job in jobs]
                reader.send([lease.manifest.to_bytes() for lease in leases])
                waited, began = 0.0, time.perf_counter()
                await asyncio.gather(
                    *(job.prefill(timed(lease.mark_ready)) for job, lease in zip(jobs, leases, strict=True))
                )
                seconds = time.perf_counter() - began
                checksum = await asyncio.to_thread(reader.recv)
    return waited, seconds, checksum


def staging() -> None:
    """Eight 512-token prompts in one step of the sim engine, read over TCP by another process meanwhile."""

    async def run() -> dict[str, list[tuple[float, float, int]]]:
        async with Engine.load(as_config(SIM | {"scheduler": {"token_budget": 4096}})) as engine:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            context.Process(target=_read_tickets, args=(engine.pool.layout, theirs)).start()
            samples = {"sync": [], "non_blocking": [], "async": []}
            for _ in range(3):
                for mode, taken in samples.items():
                    taken.append(await _staged_batch(engine, mode, ours))
            ours.send(None)
            return samples

    samples = uvloop.run(run())
    assert len({checksum for taken in samples.values() for *_, checksum in taken}) == 1, "the modes differ"
    for mode, taken in samples.items():
        waited, seconds, _ = map(statistics.median, zip(*taken, strict=True))
        print(
            f"staging {mode}: the model thread waits {waited * 1000:.1f} ms; {4096 / seconds:,.0f} tokens/s"
        )


class Ranks(End):
    """All the ranks of one side in one process, each with its heads of the same memory."""

    async def prepare(self, pool: pdmesh.KVPool) -> None:
        size = self.options["theirs" if self.owner else "ours"]
        self.ranks = []
        for rank in range(size):
            layout = dataclasses.replace(pool.layout, tp_size=size, tp_rank=rank)
            share = [pool.layer(n)[:, layout.heads.start : layout.heads.stop] for n in range(layout.layers)]
            self.ranks.append(await pdmesh.Connector(pdmesh.KVPool.wrap(layout, share), **TCP).__aenter__())

    async def give(self, requests: list[TransferRequest]) -> None:
        leases = [await rank.offer(requests[0].blocks, readers=self.options["ours"]) for rank in self.ranks]
        self.pipe.send([lease.manifest.to_bytes() for lease in leases])
        for lease in leases:
            await lease.wait()

    async def take(self, requests: list[TransferRequest]) -> None:
        manifests = [pdmesh.Manifest.from_bytes(ticket) for ticket in self.pipe.recv()]
        await asyncio.gather(*(rank.load(manifests, requests[0].into) for rank in self.ranks))


def tensor_parallelism() -> None:
    sizes = [(1, 1), (2, 2), (1, 2), (2, 1), (2, 8), (4, 2)]
    contenders = [
        Contender(f"{theirs} to {ours}", Ranks, {"theirs": theirs, "ours": ours}) for theirs, ours in sizes
    ]
    seconds = {name: result[LLAMA.name].seconds for name, result in race(contenders, [LLAMA], ROUNDS).items()}
    equal = min(seconds["1 to 1"], seconds["2 to 2"])
    for name, taken in seconds.items():
        print(f"TP {name}: {LLAMA.nbytes / taken / 1e9:.2f} GB/s, {equal / taken:.2f} of equal TP")


def checksums() -> None:
    contenders = [Contender(str(verify), Pdmesh, TCP | {"verify": verify}) for verify in (False, True)]
    plain, verified = (result[SCATTERED.name] for result in race(contenders, [SCATTERED], ROUNDS).values())
    gigabytes = SCATTERED.nbytes / 1e9
    print(
        f"verify: {gigabytes / verified.seconds:.2f} GB/s against {gigabytes / plain.seconds:.2f}; "
        f"{(verified.cpu_seconds - plain.cpu_seconds) / gigabytes:.2f} more CPU s/GB"
    )


def scale() -> None:
    for mib in (256, 2560):
        command = [
            sys.executable,
            "-m",
            "pdmesh",
            "bench",
            "transfer",
            "--transport=tcp",
            f"--size-mib={mib}",
        ]
        result = json.loads(subprocess.check_output([*command, "--json"]))
        (row,) = result["rows"]
        print(
            f"{mib} MiB: {row['gb_per_second']:.2f} GB/s, {row['share_of_limit']:.2f} of iperf3 -Z; "
            f"memory grew by {result['memory_growth_bytes'] / 2**20:.1f} MiB"
        )


class Watched(Pdmesh):
    """Notes how late a timer of 1 ms fires, over and over, while a transfer runs."""

    async def _watching(self, work) -> None:
        self.delays, transfer = [], asyncio.ensure_future(work)
        await asyncio.sleep(0)
        while not transfer.done():
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            self.delays.append(max(0.0, time.perf_counter() - began - 0.001))
        await transfer

    async def give(self, requests: list[TransferRequest]) -> None:
        await self._watching(super().give(requests))

    async def take(self, requests: list[TransferRequest]) -> None:
        await self._watching(super().take(requests))


def loop_delay() -> None:
    contenders = [Contender(transport, Watched, {"transport": transport}) for transport in ("tcp", "shm")]
    for name, result in race(contenders, [LLAMA], 2 * ROUNDS).items():
        print(
            f"event loop delay over {name}: p99 {np.percentile(result[LLAMA.name].delays, 99) * 1000:.2f} ms"
        )


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (overlap, staging, tensor_parallelism, checksums, scale, loop_delay)
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
