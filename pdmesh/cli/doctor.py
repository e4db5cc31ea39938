"""`pdmesh doctor`."""

import json

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(as_json: bool) -> None:
    """Show this machine's transports, and how to get the rest."""
    from pdmesh.launch.doctor import examine

    groups = examine()
    if as_json:
        found = {group: {name: each._asdict() for name, each in groups[group].items()} for group in groups}
        click.echo(json.dumps(found, indent=2))
        return
    table = Table(box=None, show_header=False, pad_edge=False)
    for width in (10, 3, None):
        table.add_column(width=width, overflow="fold")
    for findings in groups.values():
        for name, finding in findings.items():
            detail = Text(finding.detail)
            if finding.fix:
                detail.append(f"\n{finding.fix}", "dim")
            verdict = Text("yes", "green") if finding.ok else Text("no", "yellow")
            table.add_row(Text(name.replace("_", " "), "bold"), verdict, detail)
        table.add_row()
    best = next(name for name, finding in groups["transports"].items() if finding.ok)
    Console().print(table, Text(f"Between two nodes on this machine, --transport auto tries {best} first."))
