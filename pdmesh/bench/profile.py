"""The measurement behind `pdmesh bench profile`: what a model, a link and the mesh cost on this machine."""

import asyncio
from collections.abc import Callable

import torch

from pdmesh.bench.overheads import StartPair, link_gbit, request_and_handoff_ms
from pdmesh.bench.steps import StepTimer
from pdmesh.config import Config
from pdmesh.config.sources import override
from pdmesh.engine.engine import Engine
from pdmesh.planner.profile import VERSION, Profile


async def measure_profile(
    config: Config, seconds: float, progress: Callable[[str], None], start_pair: StartPair
) -> Profile:
    """Time the model's steps for about `seconds`, then a local link, then a mesh of sim nodes."""
    # The contexts are made up, so none may reach a cache or its tiers.
    config = override(config, {"cache.prefix_caching": False})
    async with await asyncio.to_thread(Engine.load, config, progress) as engine:
        prefill, decode = await StepTimer(engine, config, progress).measure(seconds)
        blocks = engine.stats().total
    layout, device = engine.pool.layout, engine.pool.device
    progress("Timing a link")
    gbit = await link_gbit(config, layout, device)
    progress("Timing requests through a mesh of sim nodes")
    request_ms, handoff_ms = await request_and_handoff_ms(config, layout.layers, start_pair)
    threads = config.model.threads or torch.get_num_threads()
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"a {threads}-thread CPU"
    return Profile(
        version=VERSION,
        model=f"{'the sim engine' if config.model.engine == 'sim' else config.model.name} in {layout.dtype}",
        device=hardware,
        layers=layout.layers,
        kv_bytes_per_token=layout.block_bytes // layout.block_size,
        pool_tokens=blocks * layout.block_size,
        max_length=engine.max_length,
        request_ms=round(request_ms, 2),
        handoff_ms=round(handoff_ms, 2),
        link_gbit=float(f"{gbit:.3g}"),
        prefill=prefill,
        decode=decode,
    )
