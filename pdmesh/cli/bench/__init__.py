"""`pdmesh bench`."""

import click

from pdmesh.cli.bench.serve import serve
from pdmesh.cli.bench.transfer import transfer


@click.group(commands=[serve, transfer])
def bench() -> None:
    """Measure a link between two nodes, or an OpenAI endpoint."""
