"""`pdmesh up` and `pdmesh serve`."""

import asyncio
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import click

from pdmesh.cli.settings import CREDENTIALS, DAEMON, LISTENING, LOGGING, SHARED, configured
from pdmesh.cli.terminal import Reporter
from pdmesh.config import Config
from pdmesh.config.schema import pair_counts
from pdmesh.errors import ConfigError

if TYPE_CHECKING:
    from pdmesh.launch.embed import Daemon

COUNT = click.IntRange(min=0)


@click.command()
@click.option("--prefill", type=COUNT, metavar="N", help="Prefill nodes.  [default: 1, or 0 with --both]")
@click.option("--decode", type=COUNT, metavar="N", help="Decode nodes.  [default: 1, or 0 with --both]")
@click.option("--both", type=COUNT, metavar="N", default=0, help="Nodes that do both, with no hand-off.")
@click.option("--ray", metavar="ADDRESS", help="Run the nodes on this Ray cluster: host:port, or auto.")
@configured([*LISTENING, *SHARED, *CREDENTIALS, *LOGGING])
def up(config: Config, prefill: int | None, decode: int | None, both: int, ray: str | None) -> None:
    """Run a whole mesh behind one OpenAI endpoint.

    Each node is a process, on free ports and with its share of the cores and GPUs. A node that dies is
    restarted. Without a secret, the mesh makes its own. SIGTERM, unlike Ctrl-C, lets requests finish.
    """
    from pdmesh.launch import actors, process, secret
    from pdmesh.launch.local import local_mesh

    reporter = Reporter(logged=config.log.format == "json")
    prefill, decode = pair_counts(prefill, decode, both)
    config = secret.with_secrets_loaded(config)
    makes_secret = not config.security.secret
    if makes_secret:
        config = asyncio.run(secret.with_own_secret(config))

    def announce(router: "Daemon") -> None:
        if makes_secret:
            try:
                file = secret.secret_file(str(config.security.secret), int(router.url.rpartition(":")[2]))
                reporter.say(f"Its secret is in {files.enter_context(file)}, where drain and doctor find it")
            except ConfigError as error:
                reporter.say(f"To use drain and doctor, give this mesh a secret: {error}", "yellow")
        reporter.say(f"The mesh is ready at {router.url} (control {router.address})", "bold")
        reporter.say(f'Try: pdmesh generate --url {router.url} "Hello"')

    process.start_logging("router", config.log.level, config.log.format)
    with ExitStack() as cluster, ExitStack() as files:
        if ray is not None:
            cluster.enter_context(actors.connected(ray))
        start = local_mesh if ray is None else actors.ray_mesh
        mesh = start(config, prefill=prefill, decode=decode, both=both, progress=reporter.progress)
        process.serve(mesh, announce, on_abort=files.close)


@click.command()
@configured([*DAEMON, *LISTENING, *SHARED, *CREDENTIALS, *LOGGING])
def serve(config: Config) -> None:
    """Run one daemon: a node on one device, or a router.

    Daemons may start in any order: a node keeps trying to join its routers. SIGTERM drains, then exits.

    \b
    pdmesh serve --role router --port 8000
    pdmesh serve --role prefill --port 8100 --router http://127.0.0.1:8000
    pdmesh serve --role decode --port 8200 --router http://127.0.0.1:8000
    """
    from pdmesh.launch import process
    from pdmesh.launch.embed import Node, Router

    reporter = Reporter(logged=config.log.format == "json")
    name = config.node.id or config.node.role
    daemon = (
        Router(config)
        if config.node.role == "router"
        else Node(config, progress=partial(reporter.progress, name))
    )
    routers = () if config.node.role == "router" else config.node.routers
    joining = f", and is trying to join {', '.join(routers)}" if routers else ""

    def announce(_: "Daemon") -> None:
        reporter.say(f"{name} is ready at {daemon.url} (control {daemon.address}){joining}", "bold")

    process.start_logging(name, config.log.level, config.log.format)
    process.serve(daemon, announce)
