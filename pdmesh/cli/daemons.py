"""`pdmesh up` and `pdmesh serve`."""

import asyncio
from functools import partial

import click

from pdmesh.cli.settings import DAEMON, LISTENING, SHARED, configured
from pdmesh.cli.terminal import Notes
from pdmesh.config import Config

log_level = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
)
COUNT = click.IntRange(min=0)


@click.command()
@click.option("--prefill", type=COUNT, metavar="N", help="Prefill nodes.  [default: 1, or 0 with --both]")
@click.option("--decode", type=COUNT, metavar="N", help="Decode nodes.  [default: 1, or 0 with --both]")
@click.option("--both", type=COUNT, metavar="N", default=0, help="Nodes that do both, and so move no KV.")
@configured([*LISTENING, *SHARED])
@log_level
def up(config: Config, prefill: int | None, decode: int | None, both: int, log_level: str) -> None:
    """Run a whole mesh behind one OpenAI endpoint.

    Each node is a process, on free ports and with its share of the cores and GPUs.
    """
    from pdmesh.launch import process
    from pdmesh.launch.local import local_mesh

    notes, usual = Notes(), 0 if both else 1

    async def work() -> None:
        async with local_mesh(
            config,
            prefill=usual if prefill is None else prefill,
            decode=usual if decode is None else decode,
            both=both,
            progress=notes.progress,
            log_level=log_level,
        ) as router:
            notes.say(f"The mesh is ready at {router.url} (control {router.address})", "bold")
            notes.say(f'Try: pdmesh generate --url {router.url} "Hello"')
            await asyncio.Future()

    process.start_logging("router", log_level)
    process.run(work())


@click.command()
@configured([*DAEMON, *LISTENING, *SHARED])
@log_level
def serve(config: Config, log_level: str) -> None:
    """Run one daemon: a node on one device, or a router.

    Daemons may start in any order: a node keeps trying to join its routers.
    """
    from pdmesh.launch import process
    from pdmesh.launch.embed import Node, Router

    notes, name = Notes(), config.node.id or config.node.role
    daemon = (
        Router(config)
        if config.node.role == "router"
        else Node(config, progress=partial(notes.progress, name))
    )
    process.start_logging(name, log_level)
    process.serve(
        daemon, lambda: notes.say(f"{name} is ready at {daemon.url} (control {daemon.address})", "bold")
    )
