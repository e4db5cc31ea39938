"""`pdmesh bench serve`."""

import dataclasses
import json
import random
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pdmesh.cli.bench.progress import progress_bar
from pdmesh.cli.terminal import printable
from pdmesh.errors import Unavailable

if TYPE_CHECKING:
    from pdmesh.cli.bench.driver import Call
    from pdmesh.cli.bench.report import Report

TOKEN_IDS = range(40, 120)  # in every vocabulary
WORDS = "the of and to in is that it for on with as was by at from this be or an are not but had".split()  # noqa: SIM905
COUNT = click.IntRange(1, 10_000_000)
POSITIVE = click.FloatRange(0, min_open=True)


@click.command(context_settings={"show_default": True})
@click.option("--url", default="http://127.0.0.1:8000", help="Any OpenAI endpoint.")
@click.option("--model", help="[default: the first that the endpoint lists]")
@click.option("--api-key", envvar="PDMESH_API_KEY", show_envvar=True)
@click.option("--requests", type=COUNT, default=32)
@click.option("--rate", type=POSITIVE, help="Poisson arrivals a second.  [default: all at once]")
@click.option("--concurrency", type=COUNT, help="The most requests in flight.  [default: no limit]")
@click.option("--prompt-tokens", type=COUNT, default=128)
@click.option("--output-tokens", type=COUNT, default=64)
@click.option("--slo-ttft-ms", type=POSITIVE, default=2000.0, help="For the first token.")
@click.option("--slo-gap-ms", type=POSITIVE, default=200.0, help="For the p99 of a request's own gaps.")
@click.option("--chat", is_flag=True, help="Send words to the chat route, not token ids to completions.")
@click.option("--allow-eos", is_flag=True, help="Send no ignore_eos, which some endpoints refuse.")
@click.option("--seed", type=int, default=0)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def serve(
    url: str,
    model: str | None,
    api_key: str | None,
    requests: int,
    rate: float | None,
    concurrency: int | None,
    prompt_tokens: int,
    output_tokens: int,
    slo_ttft_ms: float,
    slo_gap_ms: float,
    chat: bool,
    allow_eos: bool,
    seed: int,
    as_json: bool,
) -> None:
    """Measure an endpoint's latencies, throughput and goodput. It exits with 1 if a request failed."""
    from pdmesh.cli.bench.driver import driver
    from pdmesh.cli.bench.report import Slo, report
    from pdmesh.launch import process

    async def work() -> None:
        calls = synthetic(requests, rate, prompt_tokens, output_tokens, seed=seed, chat=chat)
        async with driver(url, model=model, api_key=api_key, ignore_eos=not allow_eos) as endpoint:
            with progress_bar("Requests", requests) as advance:
                began = time.perf_counter()
                records = await endpoint.play(calls, concurrency, advance)
        outcome = report(records, time.perf_counter() - began, Slo(slo_ttft_ms, slo_gap_ms))
        click.echo(json.dumps(dataclasses.asdict(outcome), indent=2)) if as_json else _show(outcome)
        if outcome.failed:
            raise Unavailable(f"{outcome.failed} of {outcome.requests} requests failed")

    if signal := process.run(work()):
        sys.exit(128 + signal)


def synthetic(
    requests: int,
    rate: float | None,
    prompt_tokens: int,
    output_tokens: int,
    *,
    seed: int,
    chat: bool = False,
) -> Iterator["Call"]:
    """Random prompts, which share no prefix for a cache to find."""
    from pdmesh.cli.bench.driver import Call

    generator, at = random.Random(seed), 0.0
    for _ in range(requests):
        if chat:
            yield Call(at, " ".join(generator.choices(WORDS, k=prompt_tokens)), output_tokens)
        else:
            yield Call(at, generator.choices(TOKEN_IDS, k=prompt_tokens), output_tokens)
        at += generator.expovariate(rate) if rate else 0


def _show(report: "Report") -> None:
    console, slo = Console(highlight=False, soft_wrap=True), report.slo
    console.print(
        f"{report.requests} requests in {report.seconds:.1f} s, {report.failed} failed; "
        f"{report.prompt_tokens:,} tokens in, {report.output_tokens:,} out\n"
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
