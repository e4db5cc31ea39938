"""`pdmesh bench`."""

import click

from pdmesh.cli.bench.profile import profile
from pdmesh.cli.bench.serve import serve
from pdmesh.cli.bench.transfer import transfer


@click.group(commands=[profile, serve, transfer])
def bench() -> None:
    """Measure a link, an OpenAI endpoint, or a model's costs."""
