"""The flags and the printed report that `bench serve` and `replay` share."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pdmesh.cli.bench.options import COUNT, slo_options, together
from pdmesh.cli.bench.progress import progress_bar
from pdmesh.cli.cmdline import hide
from pdmesh.cli.terminal import Reporter, printable
from pdmesh.errors import Unavailable

if TYPE_CHECKING:
    from pdmesh.bench.driver import TimedRequest
    from pdmesh.bench.report import LoadReport

load_options = together(
    click.option("--url", default="http://127.0.0.1:8000", metavar="URL", help="Any OpenAI endpoint."),
    click.option(
        "--model", metavar="NAME", help="The model to ask for.  [default: the first that the endpoint lists]"
    ),
    click.option(
        "--api-key", envvar="PDMESH_API_KEY", show_envvar=True, metavar="KEY", help="The endpoint's API key."
    ),
    click.option(
        "--concurrency", type=COUNT, metavar="N", help="The most requests in flight.  [default: no limit]"
    ),
    slo_options,
    click.option("--chat", is_flag=True, help="Send words to the chat route, not token ids to completions."),
    click.option("--allow-eos", is_flag=True, help="Send no ignore_eos, which some endpoints refuse."),
    click.option("--seed", type=int, default=0, help="Another seed gives prompts that no cache has seen."),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object."),
)


def run_load(
    to_send: Iterable["TimedRequest"],
    total: int | None,
    *,
    paced: bool,
    url: str,
    model: str | None,
    api_key: str | None,
    concurrency: int | None,
    slo_ttft_ms: float,
    slo_gap_ms: float,
    allow_eos: bool,
    as_json: bool,
) -> None:
    """Send the requests, and print the report of those that ended, even after a signal or a bad row."""
    hide(filter(None, [api_key]))

    from pdmesh.bench.driver import driver
    from pdmesh.bench.report import LATE_MS
    from pdmesh.bench.run import LoadRun
    from pdmesh.launch import process
    from pdmesh.planner.slo import Slo

    run = LoadRun(Slo(slo_ttft_ms, slo_gap_ms))
    reporter = Reporter()

    def show_error(error: str) -> None:
        reporter.say(f"A request failed with {error}", "red")

    async def work() -> None:
        async with driver(url, model=model, api_key=api_key, ignore_eos=not allow_eos) as endpoint:
            with progress_bar("Requests", total) as advance:
                await run.drive(endpoint, to_send, concurrency, on_end=advance, on_new_error=show_error)

    try:
        signal = process.run(work())
    finally:
        outcome = run.report()
        if outcome and as_json:
            click.echo(json.dumps(dataclasses.asdict(outcome), indent=2))
        elif outcome:
            _show(outcome)
    if paced and outcome and outcome.late and outcome.lag_ms:
        cause = "--concurrency held them back" if concurrency else "this machine or the input is too slow"
        reporter.say(
            f"Could not keep up: {outcome.late} of {outcome.requests} requests were over {LATE_MS:g} ms "
            f"late, by up to {outcome.lag_ms.max:,.0f} ms. The load was not as asked: perhaps {cause}.",
            "yellow",
        )
    if signal:
        sys.exit(128 + signal)
    if outcome and outcome.failed:
        raise Unavailable(f"{outcome.failed} of {outcome.requests} requests failed")


def _show(report: "LoadReport") -> None:
    console = Console(highlight=False, soft_wrap=True)
    slo = report.slo
    cached = ""
    if report.cached_tokens is not None and report.prompt_tokens:
        cached = f" ({report.cached_tokens / report.prompt_tokens:.1%} cached)"
    console.print(
        f"{report.requests} requests in {report.seconds:.1f} s, {report.failed} failed; "
        f"{report.prompt_tokens:,} tokens in{cached}, {report.output_tokens:,} out\n"
    )
    table = Table("ms", "p50", "p99", "max", box=None, pad_edge=False)
    for name, spread in (("First token", report.ttft_ms), ("Gap between tokens", report.gap_ms)):
        if spread:
            table.add_row(name, *(f"{value:,.1f}" for value in dataclasses.astuple(spread)))
    console.print(table)
    console.print(
        f"\nThroughput: {report.requests_per_second:.2f} requests/s, "
        f"{report.output_tokens_per_second:,.1f} output tokens/s\n"
        f"Goodput:    {report.goodput_per_second:.2f} requests/s; {report.met_slo} of {report.requests} had "
        f"their first token within {slo.ttft_ms:g} ms and a p99 gap within {slo.gap_ms:g} ms"
    )
    for error, count in report.errors.items():
        console.print(Text(printable(f"{count} failed with {error}"), "red"))
