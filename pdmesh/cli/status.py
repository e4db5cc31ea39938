"""`pdmesh status`."""

import asyncio
import contextlib
import json
import time
from collections import Counter
from typing import TYPE_CHECKING

import click
import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from pdmesh.cli.settings import CREDENTIALS, DEFAULT_URL, as_json, configured
from pdmesh.cli.status_notes import notes, problems
from pdmesh.cli.terminal import size
from pdmesh.config import Config
from pdmesh.config.secrets import secrets_of
from pdmesh.connector.causes import path_name
from pdmesh.errors import Error, Unauthorized, Unavailable, for_operator
from pdmesh.launch.logs import one_line
from pdmesh.mesh.protocol.messages import NodeStatus

if TYPE_CHECKING:
    from pdmesh.mesh.client.client import Client

WATCH_SECONDS = 1.0
TEXT_COLUMNS = ("Node", "Role", "State", "Version", "Server", "Connector", "KV read")  # the rest are numbers
# The columns that a narrow table drops, in order.
OPTIONAL_COLUMNS = ("Leases", "Cached", "Version", "Blocks", "Waiting", "Hits", "Server", "Role")
SERVER_COLUMNS = ("Server", "Connector")  # only where a node has a server
STATE_STYLES = {"ready": "green", "unreachable": "red", "lost": "red"}


@click.command()
@click.option(
    "--url", default=DEFAULT_URL, show_default=True, metavar="URL", help="The router, or one node, to ask."
)
@click.option("--watch", is_flag=True, help="Ask every second, until Ctrl-C.")
@click.option("--check", is_flag=True, help="Exit with 1, and say why, unless the mesh is healthy.")
@configured(CREDENTIALS)
@as_json
def status(config: Config, url: str, watch: bool, check: bool, as_json: bool) -> None:
    """Show each node's load, blocks, hit rate and transports.

    Notes under the table say why a node was lost, is stalled or unreachable or has joined no router, why a
    link is down or on TCP, why KV cannot reach a GPU directly, why two nodes are never paired, and what a
    vLLM or SGLang server lacks.
    """
    from pdmesh.mesh.client.client import Client

    if watch and check:
        raise click.UsageError("--check asks once, and --watch for ever")
    console = Console()
    if not console.is_terminal:
        console.width = 1 << 16  # so that grep finds whole lines

    async def work() -> None:
        async with Client(url, api_key=config.security.api_key, secret=secrets_of(config.security)) as client:
            if watch:
                await _watch(client, console, as_json)
                return
            reply = await client.status()
            if as_json:
                click.echo(json.dumps(reply, indent=2))
            else:
                console.print(render_status(reply, console.width))
            if check and (found := problems(*_parsed(reply), has_model=bool(await client.models()))):
                raise Unavailable(one_line(f"the mesh is not healthy: {'; '.join(found)}"))

    with contextlib.suppress(KeyboardInterrupt) if watch else contextlib.nullcontext():
        asyncio.run(work())


async def _watch(client: "Client", console: Console, as_json: bool) -> None:
    """Show the status every second. If the router is down, show that and keep polling."""
    in_place = console.is_terminal and not as_json
    with Live(console=console, auto_refresh=False) if in_place else contextlib.nullcontext() as live:
        while True:
            try:
                reply = await client.status()
            except Unauthorized:
                raise
            except Error as error:
                reply = {"error": for_operator(error)}
            if as_json:
                click.echo(json.dumps(reply))
            else:
                body = (
                    _text(reply["error"], "red") if "error" in reply else render_status(reply, console.width)
                )
                frame = Group(Text(time.strftime("%X"), "dim"), body)
                if live:
                    live.update(frame, refresh=True)
                else:
                    console.print(frame)
            await asyncio.sleep(WATCH_SECONDS)


def _parsed(reply: dict[str, object]) -> tuple[list[NodeStatus], list[NodeStatus]]:
    """The nodes, and those that were lost."""
    return (
        msgspec.convert(reply["nodes"], list[NodeStatus]),
        msgspec.convert(reply.get("lost", []), list[NodeStatus]),
    )


def render_status(reply: dict[str, object], width: int) -> RenderableType:
    nodes, lost = _parsed(reply)
    if not nodes and not lost:
        return Text("No node has joined this router.")
    rows = list(map(_row, nodes + lost))
    widths = {name: max(len(name), *(row[name].cell_len for row in rows)) for name in rows[0]}
    if not any(node.upstream for node in nodes):
        widths = {name: width for name, width in widths.items() if name not in SERVER_COLUMNS}
    is_mixed = len({node.version for node in nodes}) > 1
    for name in OPTIONAL_COLUMNS:
        if sum(widths.values()) + len(widths) - 1 > width and not (name == "Version" and is_mixed):
            widths.pop(name, None)
    columns = [
        Column(name, overflow="fold", justify="left" if name in TEXT_COLUMNS else "right") for name in widths
    ]
    table = Table(*columns, box=None, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(row[name] for name in widths))
    lines = notes(nodes, lost)
    return Group(table, *map(_text, ["", *lines] if lines else []))


def _row(node: NodeStatus) -> dict[str, Text]:
    blocks, prefixes = node.blocks, node.prefix_cache or {}
    server = node.upstream
    by_path: Counter[str] = Counter()
    for transport, staged, nbytes in node.kv_read():
        by_path[path_name(transport, staged=staged)] += nbytes
    read = ", ".join(f"{name} {size(nbytes)}" for name, nbytes in by_path.items() if nbytes)
    cells = {
        "Node": node.id,
        "Role": node.role,
        "State": node.state,
        "Version": node.version,
        "Server": server and f"{server.engine} {server.version}".strip(),
        "Connector": (server and server.connector) or None,
        "Running": node.running,
        "Waiting": node.waiting,
        "Leases": node.leases,
        "Held": blocks and blocks.held,
        "Cached": blocks and blocks.cached,
        "Blocks": blocks and blocks.total,
        "Hits": f"{prefixes.get('hits', 0) / prefixes['queries']:.0%}" if prefixes.get("queries") else None,
        "KV read": read or None,
    }
    styles = {"Node": "bold", "State": STATE_STYLES.get(node.state, "yellow")}
    return {name: _text("-" if cell is None else cell, styles.get(name, "")) for name, cell in cells.items()}


def _text(value: object, style: str = "") -> Text:
    return Text(one_line(str(value)), style)
