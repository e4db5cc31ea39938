"""`pdmesh drain`."""

import asyncio
import json
import typing

import click

from pdmesh.cli.settings import DEFAULT_URL, SECRET_FILE, as_json, configured
from pdmesh.config import Config
from pdmesh.config.sources import suggestion
from pdmesh.errors import ConfigError, InvalidRequest, NotFound
from pdmesh.launch.logs import one_line
from pdmesh.mesh.protocol.messages import NodeRole, NodeStatus

ROLES = click.Choice(typing.get_args(NodeRole), case_sensitive=False)


@click.command()
@click.argument("daemon")
@click.option("--url", metavar="URL", help=f"The router that looks up a node's id.  [default: {DEFAULT_URL}]")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86400),
    metavar="SECONDS",
    help="How long to wait; then streams move to other nodes.  [default: node.drain_seconds]",
)
@click.option(
    "--role", type=ROLES, metavar="|".join(ROLES.choices), help="Afterwards, return to service in this role."
)
@click.option("--resume", is_flag=True, help="Do not drain: return to service now.")
@configured([SECRET_FILE])
@as_json
def drain(
    config: Config,
    daemon: str,
    url: str | None,
    timeout: float | None,
    role: NodeRole | None,
    resume: bool,
    as_json: bool,
) -> None:
    """Take a daemon out of service, or change a node's role.

    DAEMON is a URL, a control address or a node's id. It finishes its requests and keeps running, with its
    model and its cache. This needs the mesh's secret, unless your own `pdmesh up` on this machine made it.

    \b
    pdmesh drain decode-0
    pdmesh drain decode-0 --resume
    pdmesh drain http://127.0.0.1:8200 --role prefill
    """
    from pdmesh.launch.connect import connect_to_daemon
    from pdmesh.mesh.client.client import Client
    from pdmesh.mesh.protocol.discovery import DaemonAddress

    if resume and timeout is not None:
        raise click.UsageError("--timeout is for a drain, and --resume asks for none")
    try:
        target, by_id = DaemonAddress(url or daemon), url is not None
    except ConfigError:
        if url is not None or "://" in daemon:
            raise
        target, by_id = DaemonAddress(DEFAULT_URL), True

    async def work() -> int:
        async with connect_to_daemon(target, config) as connection:
            address = _address_of(daemon, await connection.nodes()) if by_id else str(connection.peer.address)
            if role and connection.is_router and not by_id:
                raise InvalidRequest(f"{daemon} is a router, and only a node can take a --role")
        async with Client(address, secret=connection.secrets) as client:
            cut = 0 if resume else await client.drain(timeout=timeout)
            if resume or role:
                await client.set_role(role)
        return cut

    cut = asyncio.run(work())
    serving = resume or role is not None
    if as_json:
        state = "ready" if serving else "drained"
        click.echo(json.dumps({"daemon": daemon, "state": state, "role": role, "cut": cut}))
        return
    now = f"is in service{f' as {role}' if role else ''}" if serving else "is drained, until --resume"
    late = f" The time-out cut {cut} of its requests and leases." if cut else ""
    click.echo(one_line(f"{daemon} {now}.{late}"))


def _address_of(name: str, nodes: list[NodeStatus]) -> str:
    addresses = [node.address for node in nodes if node.id == name and node.address]
    if not addresses:
        raise NotFound(f"the router has no node {name!r}{suggestion(name, (node.id for node in nodes))}")
    if len(addresses) > 1:
        raise InvalidRequest(f"{name!r} is the id of several nodes: name one of {', '.join(addresses)}")
    return addresses[0]
