"""The mesh's overheads on top of its engines' steps: a request's way in and out, and a hand-off."""

import itertools
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from statistics import median
from typing import Protocol

import torch
from msgspec.structs import asdict

from pdmesh.bench.driver import TimedRequest, driver
from pdmesh.config import Config
from pdmesh.config.sources import override
from pdmesh.connector.connector import Connector
from pdmesh.data.pool import KVPool
from pdmesh.errors import Unavailable
from pdmesh.layout import KVLayout

STEP_MS = 20
REQUESTS = 12
LINK_BYTES = 64 * 2**20
LOADS = 6


class HttpService(Protocol):
    """Anything that serves the OpenAI API at a URL."""

    @property
    def url(self) -> str: ...


# Runs a router, a prefill node and a decode node with these settings, and yields the router.
StartPair = Callable[[Config], AbstractAsyncContextManager[HttpService]]


async def request_and_handoff_ms(config: Config, layers: int, start_pair: StartPair) -> tuple[float, float]:
    """Measure both overheads through HTTP, a router and two sim nodes whose steps all take one time.

    Whatever the first token, and the gap after it, take beyond a later gap is then the mesh's own.
    """
    settings = {
        "model.engine": "sim",
        "node.port": 0,
        "log.level": "error",
        "cache.blocks": 8,
        "sim": {"layers": layers, "time_to_first_token": STEP_MS, "inter_token_latency": STEP_MS},
    }
    sim = override(Config(transfer=config.transfer), settings)
    waits = []
    async with start_pair(sim) as router, driver(router.url) as endpoint:
        for number in range(REQUESTS):
            record = await endpoint.send(TimedRequest(0, [40 + number] * 32, 5))
            if record.error:
                raise Unavailable(f"a request to the sim mesh failed: {record.error}")
            waits.append(
                [late - early for early, late in itertools.pairwise([record.sent, *record.arrivals])]
            )
    first, second, later = (1000 * median(each[at] for each in waits) for at in range(3))
    return max(0.0, first - later), max(0.0, second - later)


async def link_gbit(config: Config, layout: KVLayout, device: torch.device) -> float:
    """Measure Gbit/s between two pools on this machine, over the transport that two local nodes would use."""
    count = max(1, LINK_BYTES // layout.block_bytes)
    blocks = list(range(count))
    options = asdict(config.transfer)
    seconds = []
    async with (
        Connector(KVPool(layout, count, device), **options) as owner,
        Connector(KVPool(layout, count, device), **options) as reader,
    ):
        for layer in range(layout.layers):
            owner.pool.layer(layer).fill_(1)
        for _ in range(LOADS):
            lease = await owner.offer(blocks)
            began = time.perf_counter()
            await reader.load(lease.manifest, into=blocks)
            seconds.append(time.perf_counter() - began)
    return count * layout.block_bytes * 8 / 1e9 / median(seconds)
