"""`pdmesh status`."""

import asyncio
import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click
import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from pdmesh.cli.settings import CREDENTIALS, DEFAULT_URL, as_json, configured
from pdmesh.cli.terminal import size
from pdmesh.config import Config
from pdmesh.config.secrets import secrets_of
from pdmesh.errors import Error, Unauthorized
from pdmesh.launch.logs import one_line
from pdmesh.mesh.protocol.messages import NodeStatus

if TYPE_CHECKING:
    from pdmesh.mesh.client.client import Client

WATCH_SECONDS = 1.0
MAX_NAMES = 8  # nodes in one note
TEXT_COLUMNS = ("Node", "Role", "State", "Version", "KV read")  # the other columns are numbers
# The columns that a narrow table drops, in order.
OPTIONAL_COLUMNS = ("Leases", "Cached", "Version", "Blocks", "Waiting", "Hits", "Role")
STATE_STYLES = {"ready": "green", "unreachable": "red"}


@click.command()
@click.option(
    "--url", default=DEFAULT_URL, show_default=True, metavar="URL", help="The router, or one node, to ask."
)
@click.option("--watch", is_flag=True, help="Ask every second, until Ctrl-C.")
@configured(CREDENTIALS)
@as_json
def status(config: Config, url: str, watch: bool, as_json: bool) -> None:
    """Show each node's load, blocks, hit rate and transports.

    Notes under the table say why two nodes are never paired, and why a link is on TCP.
    """
    from pdmesh.mesh.client.client import Client

    console = Console()
    if not console.is_terminal:
        console.width = 1 << 16  # so that grep finds whole lines

    async def work() -> None:
        async with Client(url, api_key=config.security.api_key, secret=secrets_of(config.security)) as client:
            if watch:
                await _watch(client, console, as_json)
            elif as_json:
                click.echo(json.dumps(await client.status(), indent=2))
            else:
                console.print(render_status(await client.status(), console.width))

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
                reply = {"error": str(error)}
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


def render_status(reply: dict[str, object], width: int) -> RenderableType:
    nodes = msgspec.convert(reply["nodes"], list[NodeStatus])
    if not nodes:
        return Text("No node has joined this router.")
    rows = list(map(_row, nodes))
    widths = {name: max(len(name), *(row[name].cell_len for row in rows)) for name in rows[0]}
    is_mixed = len({node.version for node in nodes}) > 1
    for name in OPTIONAL_COLUMNS:
        if sum(widths.values()) + len(widths) - 1 > width and not (name == "Version" and is_mixed):
            del widths[name]
    columns = [
        Column(name, overflow="fold", justify="left" if name in TEXT_COLUMNS else "right") for name in widths
    ]
    table = Table(*columns, box=None, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(row[name] for name in widths))
    notes = [*_refusals(nodes), *_slow_links(nodes)]
    return Group(table, *map(_text, ["", *notes] if notes else []))


def _row(node: NodeStatus) -> dict[str, Text]:
    blocks, prefixes = node.blocks, node.prefix_cache or {}
    read = ", ".join(f"{name} {size(count)}" for name, count in (node.kv_bytes_read or {}).items() if count)
    cells = {
        "Node": node.id,
        "Role": node.role,
        "State": node.state,
        "Version": node.version,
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


def _refusals(nodes: list[NodeStatus]) -> Iterator[str]:
    reported = set()
    for node in nodes:
        others = defaultdict(list)
        for other, reason in (node.refused or {}).items():
            if (other, node.id) not in reported:
                reported.add((node.id, other))
                others[reason].append(other)
        for reason, names in others.items():
            yield f"{node.id} is never paired with {_listed(names)}: {reason}"


def _slow_links(nodes: list[NodeStatus]) -> Iterator[str]:
    ids = {node.address: node.id for node in nodes}
    for node in nodes:
        owners = defaultdict(list)
        for address, link in (node.links or {}).items():
            if link.transport == "tcp" and link.reason:
                owners[link.reason].append(ids.get(address, address))
        for reason, names in owners.items():
            yield f"{node.id} reads from {_listed(names)} over tcp: {reason}"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else ""
    return ", ".join(names[:MAX_NAMES]) + more


def _text(value: object, style: str = "") -> Text:
    return Text(one_line(str(value)), style)
