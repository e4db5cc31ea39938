"""What the worst request of each kind costs a mesh: `python -m benchmarks.limits [PART OF A KIND'S NAME]...`.

A router, a prefill node and a decode node run as sim daemons, the router with its address space capped. In
each, a timer measures how long the loop goes without a turn. "Held" is the CPU time that the daemon spent in
that gap, which other processes cannot stretch; the gap's wall time follows it. The run fails if a request
gets an unexpected status, or a loop is held for longer than the target. Linux only.
"""

import asyncio
import multiprocessing
import re
import resource
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import uvloop

import pdmesh
from pdmesh.launch.process import serve, start_logging
from tests.heavy_requests import KINDS, LONG_PROMPT, Post
from tests.waiting import until

ROUTER_BYTES = 600_000_000
TARGET_SECONDS = 0.1
TICK_SECONDS = 0.005
SETTINGS = {
    "model.engine": "sim",
    "model.max_length": LONG_PROMPT + 64,
    "model.threads": 1,
    "node.port": 0,
    "cache.blocks": 80_000,
    "sim.layers": 1,
    "sim.kv_heads": 1,
    "sim.head_dim": 4,
}
SPAWN = multiprocessing.get_context("spawn")


class Daemon:
    """A daemon in a process of its own, and what its timer has measured since `reset`."""

    def __init__(self, role: str, router: str | None = None) -> None:
        self._held, self._gap, self._cpu = (SPAWN.RawValue("d") for _ in range(3))
        self._ticks = SPAWN.RawValue("q")
        self._ready = SPAWN.Queue()
        settings = SETTINGS | {"node.role": role, "node.routers": [router] if router else []}
        process = SPAWN.Process(target=self._main, args=[settings], daemon=True)
        process.start()
        self.process = process

    def _main(self, settings: dict[str, object]) -> None:
        start_logging(settings["node.role"], "warning")
        if settings["node.role"] == "router":
            resource.setrlimit(resource.RLIMIT_AS, (ROUTER_BYTES, ROUTER_BYTES))
            serve(pdmesh.Router(settings, nodes=2), self._on_ready)
        else:
            serve(pdmesh.Node(settings), self._on_ready)

    def _on_ready(self, daemon: pdmesh.Node | pdmesh.Router) -> None:
        self._ready.put((daemon.url, daemon.address))
        self._tick(time.monotonic(), time.process_time())

    def _tick(self, wall_before: float, cpu_before: float) -> None:
        wall, cpu = time.monotonic(), time.process_time()
        self._gap.value = max(self._gap.value, wall - wall_before)
        self._held.value = max(self._held.value, min(wall - wall_before, cpu - cpu_before))
        self._cpu.value += cpu - cpu_before
        self._ticks.value += 1
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick, wall, cpu)

    def ready(self) -> tuple[str, str]:
        """Its URL and its control address."""
        return self._ready.get(timeout=120)

    def reset(self) -> None:
        self._held.value = self._gap.value = self._cpu.value = 0
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")  # the peak of its memory

    async def measured(self) -> tuple[float, float, float, int]:
        """The longest hold and gap, and all its CPU time, in seconds; and its peak of memory, in bytes."""
        busy = True
        while busy:  # what it does after its reply also counts
            cpu, last_tick = self._cpu.value, self._ticks.value + 10
            await until(lambda last_tick=last_tick: self._ticks.value >= last_tick)
            busy = self._cpu.value - cpu > 2 * TICK_SECONDS
        return self._held.value, self._gap.value, self._cpu.value, self._peak()

    def _peak(self) -> int:
        return 1024 * int(
            re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]
        )


async def measure(daemons: list[Daemon], url: str, request: Post) -> tuple[Counter[int], list[tuple]]:
    """The statuses that the request's copies got, and what each daemon measured."""
    for daemon in daemons:
        daemon.reset()
    async with aiohttp.ClientSession() as session:
        replies = await asyncio.gather(*(request.send(session, url) for _ in range(request.copies)))
    return Counter(status for status, _ in replies), await asyncio.gather(*map(Daemon.measured, daemons))


async def run(daemons: list[Daemon], url: str, names: list[str]) -> list[str]:
    """Print a row for each kind, and return those that miss the target."""
    async with pdmesh.Client(url) as client:

        async def joined() -> bool:
            return [node["state"] for node in (await client.status())["nodes"]] == ["ready"] * 2

        await until(joined)
    await measure(daemons, url, KINDS["long text"].make(100))
    columns = ["Kind", "At its limit", "Status", "Router", "Prefill", "Decode", "Peak MB", "Usual", "CPU ms"]
    print(
        "Router, Prefill, Decode: ms held (ms of wall time). CPU ms: all three, at the usual size and 10x.\n"
    )
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    missed = []
    for name in names:
        kind = KINDS[name]
        sizes = kind.usual, 10 * kind.usual, kind.limit
        *smaller, (statuses, worst) = runs = [await measure(daemons, url, kind.make(size)) for size in sizes]
        expected = {kind.status, 429} if kind.unit == "requests" else {kind.status}
        is_served = all(kind.status in seen and seen.keys() <= expected for seen, _ in runs)
        if not is_served or any(held > TARGET_SECONDS for _, each in runs for held, *_ in each):
            missed.append(name)
        row = [
            name,
            f"{kind.limit:,} {kind.unit}",
            ", ".join(map(str, sorted(statuses))),
            *(f"{1000 * held:.0f} ({1000 * gap:.0f})" for held, gap, *_ in worst),
            " / ".join(f"{peak / 1e6:.0f}" for *_, peak in worst),
            f"{kind.usual:,}",
            ", ".join(f"{1000 * sum(cpu for _, _, cpu, _ in each):.0f}" for _, each in smaller),
        ]
        print("| " + " | ".join(row) + " |", flush=True)
    return missed


def main() -> None:
    names = [name for name in KINDS if any(part in name for part in sys.argv[1:] or [""])]
    with ExitStack() as stack:
        router = Daemon("router")
        stack.callback(router.process.kill)
        url, address = router.ready()
        nodes = [Daemon(role, address) for role in ("prefill", "decode")]
        for node in nodes:
            stack.callback(node.process.kill)
        for node in nodes:
            node.ready()
        missed = uvloop.run(run([router, *nodes], url, names))
    if missed:
        sys.exit(f"\nThese miss the target: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
