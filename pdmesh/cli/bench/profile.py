"""`pdmesh bench profile`."""

import asyncio
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click
from rich.console import Console
from rich.table import Column, Table

from pdmesh.cli.bench.options import POSITIVE
from pdmesh.cli.output import OUTPUT, save
from pdmesh.cli.settings import configured
from pdmesh.cli.terminal import Notes, printable, size
from pdmesh.config import Config
from pdmesh.config.sources import override

if TYPE_CHECKING:
    from pdmesh.planner.profile import Profile


@click.command(context_settings={"show_default": True})
@click.option(
    "--output", "-o", type=OUTPUT, help="Where to save it.  [default: profile.json, or none with --json]"
)
@click.option(
    "--seconds",
    type=POSITIVE,
    default=60.0,
    show_default=True,
    help="How long to time steps. A longer run reaches larger ones.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the profile.")
@configured()
def profile(config: Config, output: Path | None, seconds: float, as_json: bool) -> None:
    """Measure a model on this machine, for `pdmesh plan --profile`.

    Give it a node's settings. For nodes that will share this machine's cores, set model.threads, and run as
    many profiles at once as there will be nodes.
    """
    from pdmesh.launch import process

    if not output and not as_json:
        output = OUTPUT.convert("profile.json", None, None)
    notes = Notes()

    async def work() -> None:
        measured = await measure(config, seconds, functools.partial(notes.progress, "profile"))
        click.echo(measured.to_json(), nl=False) if as_json else _show(measured)
        if output:
            save(output, measured.to_json())
            notes.say(f"Wrote {output}, for `pdmesh plan TRACE --profile`")

    if signal := process.run(work()):
        sys.exit(128 + signal)


async def measure(config: Config, seconds: float, progress: Callable[[str], None]) -> "Profile":
    import torch

    from pdmesh.bench.overheads import link_gbit, request_and_handoff_ms
    from pdmesh.bench.steps import Steps
    from pdmesh.engine.engine import Engine
    from pdmesh.planner.profile import VERSION, Profile

    # The contexts are made up, so none may reach a cache or its tiers.
    config = override(config, {"cache.prefix_caching": False})
    async with await asyncio.to_thread(Engine.load, config, progress) as engine:
        prefill, decode = await Steps(engine, config, progress).measure(seconds)
        blocks = engine.stats().total
    layout, device = engine.pool.layout, engine.pool.device
    progress("Timing a link")
    gbit = await link_gbit(config, layout, device)
    progress("Timing requests through a mesh of sim nodes")
    request_ms, handoff_ms = await request_and_handoff_ms(config, layout.layers)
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


def _show(profile: "Profile") -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    console.print(printable(f"{profile.model}, on {profile.device}"))
    for heading, points in (("Prompt tokens", profile.prefill), ("Streams", profile.decode)):
        columns = (Column(name, justify="right") for name in (heading, "Context", "ms a step"))
        table = Table(*columns, box=None, pad_edge=False)
        for point in points:
            table.add_row(f"{point.tokens:,}", f"{point.context:,}", f"{point.ms:,.1f}")
        console.print()
        console.print(table)
    console.print(
        f"\nThe mesh adds {profile.request_ms:.1f} ms to a first token, and {profile.handoff_ms:.1f} ms to "
        f"the gap after it.\nThe pool holds {profile.pool_tokens:,} tokens of "
        f"{size(profile.kv_bytes_per_token)}, and a local link carries {profile.link_gbit:g} Gbit/s."
    )
