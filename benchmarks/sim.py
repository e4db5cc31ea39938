"""The sim engine's latencies, as a client measures them, against its settings: `python -m benchmarks.sim`.

One mesh of three processes serves every row, and its settings change through the admin route.
"""

import asyncio
import itertools
import statistics

import aiohttp
import uvloop

from benchmarks.planner import show
from pdmesh.bench.driver import RequestRecord, driver
from pdmesh.bench.requests import synthetic
from pdmesh.config.sources import as_config
from pdmesh.launch.local import local_mesh

PROMPT_TOKENS = 400
MESH = {"model.engine": "sim", "node.port": 0, "cache.blocks": 512, "sim.seed": 0, "log.level": "error"}


def first_tokens(records: list[RequestRecord]) -> list[float]:
    return [1000 * (record.arrivals[0] - record.sent) for record in records]


def gaps(records: list[RequestRecord]) -> list[float]:
    """Without each answer's first, which includes the end of its hand-off."""
    pairs = (pair for record in records for pair in itertools.pairwise(record.arrivals[1:]))
    return [1000 * (late - early) for early, late in pairs]


TTFT = first_tokens, {"requests": 30, "output_tokens": 2}, 1
GAP = gaps, {"requests": 1, "output_tokens": 200}, 1
GAP_OF_FIVE = gaps, {"requests": 5, "output_tokens": 200}, 5
# The settings; what is timed, of which requests, and how many at once; the mean and deviation due.
ROWS = [
    ({}, TTFT, 0, 0),
    ({"time_to_first_token": 200}, TTFT, 200, 0),
    ({"time_to_first_token": 200, "time_to_first_token_std_dev": 40}, TTFT, 200, 40),
    ({"prefill_overhead": 50, "prefill_time_per_token": 0.5}, TTFT, 250, 0),
    ({"kv_cache_transfer_latency": 150}, TTFT, 150, 0),
    ({"kv_cache_transfer_time_per_token": 0.25}, TTFT, 100, 0),
    ({"inter_token_latency": 20}, GAP, 20, 0),
    ({"inter_token_latency": 20, "inter_token_latency_std_dev": 4}, GAP, 20, 4),
    ({"inter_token_latency": 20, "time_factor_under_load": 3, "max_num_seqs": 9}, GAP_OF_FIVE, 40, 0),
]


async def main() -> None:
    config, rows = as_config(MESH), []
    async with (
        local_mesh(config, prefill=1, decode=1, both=0, progress=lambda *_: None) as router,
        driver(router.url) as endpoint,
        aiohttp.ClientSession(raise_for_status=True) as session,
    ):
        admins = [f"http://{node['http']}/admin/config" for node in (await router.status())["nodes"]]

        async def change(values: dict[str, object]) -> None:
            await asyncio.gather(*(session.post(admin, json=values) for admin in admins))

        warm_up = synthetic(2, None, PROMPT_TOKENS, 4, seed=len(ROWS))
        await endpoint.drive(warm_up, lambda _: None)
        for seed, (settings, (times, load, at_once), mean, deviation) in enumerate(ROWS):
            await change(settings)
            calls = synthetic(rate=None, prompt_tokens=PROMPT_TOKENS, seed=seed, **load)
            records: list[RequestRecord] = []
            await endpoint.drive(calls, records.append, at_once)
            assert not any(record.error for record in records)
            await change({key: getattr(config.sim, key) for key in settings})
            found = times(records)
            rows.append(
                [
                    ", ".join(f"`{key}={value}`" for key, value in settings.items()) or "none",
                    "First token" if times is first_tokens else f"Gap, {at_once} at once",
                    f"{mean} ± {deviation}",
                    f"{statistics.fmean(found):.1f} ± {statistics.stdev(found):.1f}",
                ]
            )
    show(["Settings", "Timed", "Due, ms", "Measured, ms"], rows)


if __name__ == "__main__":
    uvloop.run(main())
