"""`pdmesh doctor`."""

import asyncio
import json
import sys
from typing import TYPE_CHECKING

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pdmesh.cli.settings import SECRET_FILE, TRANSPORT, as_json, configured
from pdmesh.config import Config
from pdmesh.launch.logs import one_line

if TYPE_CHECKING:
    from pdmesh.launch.doctor import Finding


@click.command()
@click.option("--peer", metavar="URL", help="Test the way to a daemon's URL, or to any control address.")
@configured([TRANSPORT, SECRET_FILE])
@as_json
def doctor(config: Config, peer: str | None, as_json: bool) -> None:
    """Show this machine's transports, and how to get the rest.

    With --peer, it dials each port of a running daemon and reads one block over each transport. To a
    bare connector, such as a vLLM worker's, it makes each link. The exit status is then 1 if a reader on this
    machine could not work with that peer.
    """
    from pdmesh.launch.doctor import examine
    from pdmesh.launch.doctor_peer import examine_peer

    groups = examine() if peer is None else asyncio.run(examine_peer(peer, config))
    working = [name for name, finding in groups.get("transports", {}).items() if finding.ok]
    usable = [name for name in working if config.transfer.transport in ("auto", name)]
    reader = "A connector" if "connector" in groups else "A node"
    if peer is None:
        ok, verdict = True, f"Between two nodes on this machine, --transport auto tries {working[0]} first."
    elif not all(finding.ok for finding in groups["ports"].values()):
        ok, verdict = False, "A daemon on this machine could not reach it."
    elif "transports" not in groups:
        ok, verdict = True, "A router holds no KV. To test the transports, name a node."
    elif usable:
        ok, verdict = True, f"{reader} on this machine would read from it over {usable[0]}."
    else:
        ok, verdict = False, f"{reader} on this machine could not read from it over any transport."
    if as_json:
        found = {group: {name: each._asdict() for name, each in groups[group].items()} for group in groups}
        click.echo(json.dumps(found, indent=2))
    else:
        Console().print(_table(groups), Text(verdict))
    if not ok:
        sys.exit(1)


def _table(groups: dict[str, dict[str, "Finding"]]) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    for width in (10, 3, None):
        table.add_column(width=width, overflow="fold")
    for findings in groups.values():
        for name, finding in findings.items():
            detail = Text(one_line(finding.detail))
            if finding.fix:
                detail.append(f"\n{one_line(finding.fix)}", "dim")
            verdict = Text("yes", "green") if finding.ok else Text("no", "yellow")
            table.add_row(Text(name.replace("_", " "), "bold"), verdict, detail)
        table.add_row()
    return table
