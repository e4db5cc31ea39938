"""What splitting buys: a running stream's gaps while long prompts keep arriving, on the same cores."""

import asyncio
import time

import uvloop

from pdmesh.bench.driver import TimedRequest, driver
from pdmesh.bench.report import LoadReport, LoadTally, Slo
from pdmesh.bench.requests import synthetic
from pdmesh.config.sources import as_config
from pdmesh.launch.local import local_mesh

SLO = Slo(ttft_ms=10_000, gap_ms=500)
PROMPT_TOKENS, ARRIVALS, SECONDS_APART = 768, 6, 5.0
MESHES = {
    "split, budget 2048": ({"prefill": 1, "decode": 1, "both": 0}, 2048),
    "one node, budget 2048": ({"prefill": 0, "decode": 0, "both": 1}, 2048),
    "one node, budget 32": ({"prefill": 0, "decode": 0, "both": 1}, 32),
}


async def measure(nodes: dict[str, int], budget: int) -> tuple[LoadReport, LoadReport, LoadReport]:
    """The stream during the arrivals; the arrivals; and then a burst of short prompts with long answers."""
    settings = {
        "model.dtype": "float32",
        "node.port": 0,
        "cache.blocks": 1024,
        "scheduler.token_budget": budget,
    }
    mesh = local_mesh(as_config(settings | {"log.level": "error"}), **nodes, progress=lambda *_: None)
    async with mesh as router, driver(router.url) as endpoint:

        async def timed(calls: list[TimedRequest]) -> LoadReport:
            tally = LoadTally(SLO)
            began = time.perf_counter()
            await endpoint.drive(calls, tally.add)
            return tally.report(time.perf_counter() - began)

        await timed(list(synthetic(2, None, 64, 4, seed=0)))
        long = synthetic(ARRIVALS, None, PROMPT_TOKENS, 8, seed=1)
        arrivals = [call._replace(at=1 + number * SECONDS_APART) for number, call in enumerate(long)]
        stream, arrived = await asyncio.gather(
            timed(list(synthetic(1, None, 16, 400, seed=2))), timed(arrivals)
        )
        return stream, arrived, await timed(list(synthetic(16, None, 32, 64, seed=3)))


def main() -> None:
    for name, (nodes, budget) in MESHES.items():
        stream, arrived, burst = uvloop.run(measure(nodes, budget))
        assert stream.failed + arrived.failed + burst.failed == 0
        print(
            f"{name}: the stream's gap is {stream.gap_ms.p50:.0f} ms at p50 and {stream.gap_ms.p99:.0f} at "
            f"p99, with {stream.output_tokens_per_second:.1f} tokens/s; long prompts' TTFT is "
            f"{arrived.ttft_ms.p50:,.0f} ms; the burst gets {burst.output_tokens_per_second:.0f} tokens/s"
        )


if __name__ == "__main__":
    main()
