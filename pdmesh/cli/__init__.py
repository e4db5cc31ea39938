"""The `pdmesh` command. Each command imports what it needs when it runs, so that `--help` is quick."""

from typing import Any

import click

from pdmesh.cli.bench import bench
from pdmesh.cli.daemons import serve, up
from pdmesh.cli.doctor import doctor
from pdmesh.cli.drain import drain
from pdmesh.cli.generate import generate
from pdmesh.cli.plan import plan
from pdmesh.cli.replay import replay
from pdmesh.cli.status import status
from pdmesh.cli.terminal import printable
from pdmesh.errors import Error, for_operator


class _CommandGroup(click.Group):
    """The top-level group, which prints a pdmesh error as one line instead of a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(printable(" ".join(for_operator(error).splitlines()))) from None


@click.group(
    cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="pdmesh")
def main() -> None:
    """Serve an LLM from prefill nodes, which read prompts, and decode nodes, which write answers.

    To try it without a download: pdmesh generate --engine sim "Hello"
    """


main.add_command(generate)
main.add_command(up)
main.add_command(serve)
main.add_command(status)
main.add_command(drain)
main.add_command(doctor)
main.add_command(bench)
main.add_command(replay)
main.add_command(plan)
