"""Goodput at several times prefill's capacity, with each limit and none: `python -m benchmarks.overload`.

A prefill and a decode process run the sim engine. Prompts arrive at random, and a client leaves if it has no
whole answer in time. Goodput is the rate of whole answers, as a share of the mesh's measured capacity.
It leaves out the first seconds, while a queue with no limit is still short.
"""

import asyncio
import itertools
import statistics
import time
from typing import NamedTuple

import uvloop

from benchmarks.planner import show
from pdmesh.bench.driver import LoadDriver, TimedRequest, driver
from pdmesh.bench.requests import synthetic
from pdmesh.config.sources import as_config
from pdmesh.launch.local import local_mesh

PROMPT_TOKENS = 500
OUTPUT_TOKENS = 4
PATIENCE_SECONDS = 2.5
SETTLING_SECONDS = 4.0
MEASURED_SECONDS = 24.0  # over 150 answers, so that one more or less is under 1%
LOADS = (2, 5)
TARGET = 0.9
MESH = {
    "model.engine": "sim",
    "node.port": 0,
    "cache.blocks": 8192,
    "scheduler.token_budget": PROMPT_TOKENS,
    "sim.prefill_time_per_token": 0.3,
    "sim.inter_token_latency": 10,
    "log.level": "error",
}
LIMITS = [{}, {"scheduler.max_waiting": 2}, {"scheduler.max_wait_seconds": 1}]
SEEDS = itertools.count()  # no prompt is sent twice, so none is cached


class Ending(NamedTuple):
    """How a request ended, and when, in seconds from the start of its run."""

    kind: str  # "served", "429", "left" or "failed"
    sent: float
    ended: float


def prompts(count: int, rate: float | None) -> list[TimedRequest]:
    return list(synthetic(count, rate, PROMPT_TOKENS, OUTPUT_TOKENS, seed=next(SEEDS)))


async def capacity(endpoint: LoadDriver) -> float:
    """Answers a second, with enough requests in flight that prefill is never idle."""
    ends: list[float] = []
    await endpoint.drive(prompts(36, None), lambda record: ends.append(record.arrivals[-1]), concurrency=4)
    steady = ends[4:]
    return (len(steady) - 1) / (steady[-1] - steady[0])


async def overload(endpoint: LoadDriver, rate: float) -> list[Ending]:
    seconds = SETTLING_SECONDS + MEASURED_SECONDS
    requests = [each for each in prompts(int(2 * rate * seconds), rate) if each.at < seconds]
    began = time.perf_counter()

    async def client(request: TimedRequest) -> Ending:
        await asyncio.sleep(began + request.at - time.perf_counter())
        try:
            error = (await asyncio.wait_for(endpoint.send(request), PATIENCE_SECONDS)).error
            kind = "served" if not error else "429" if error.startswith("HTTP 429") else "failed"
        except TimeoutError:
            kind = "left"
        return Ending(kind, request.at, time.perf_counter() - began)

    return await asyncio.gather(*map(client, requests))


def columns(endings: list[Ending], most: float) -> list[str]:
    window = [each for each in endings if 0 <= each.ended - SETTLING_SECONDS < MEASURED_SECONDS]
    goodput = sum(each.kind == "served" for each in window) / MEASURED_SECONDS
    counts = [sum(each.kind == kind for each in endings) for kind in ("served", "429", "left", "failed")]
    refusals = [1000 * (each.ended - each.sent) for each in endings if each.kind == "429"]
    return [
        f"{goodput / most:.2f}",
        *map(str, counts),
        f"{statistics.median(refusals):.0f}" if refusals else "",
    ]


async def main() -> None:
    rows = []
    most = 0.0
    for limit in LIMITS:
        mesh = local_mesh(as_config(MESH | limit), prefill=1, decode=1, both=0, progress=lambda *_: None)
        async with mesh as router, driver(router.url) as endpoint:
            await endpoint.drive(prompts(2, None), lambda _: None, concurrency=1)
            most = most or await capacity(endpoint)  # of the first mesh, which has no limit
            name = ", ".join(f"`{key}={value}`" for key, value in limit.items()) or "none"
            for load in LOADS:
                rows.append([name, str(load), *columns(await overload(endpoint, load * most), most)])
    print(f"Capacity: {most:.2f} requests a second. The target with a limit is {TARGET} of that.")
    show(["Limit", "Load", "Goodput", "Served", "429", "Left", "Failed", "Median 429, ms"], rows)


if __name__ == "__main__":
    uvloop.run(main())
