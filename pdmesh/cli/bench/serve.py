"""`pdmesh bench serve`."""

from typing import Any

import click

from pdmesh.cli.bench.load import load_options, run_load
from pdmesh.cli.bench.options import COUNT, POSITIVE


@click.command(context_settings={"show_default": True})
@click.option("--requests", type=COUNT, default=32, metavar="N", help="How many requests to send.")
@click.option("--rate", type=POSITIVE, help="Poisson arrivals a second.  [default: all at once]")
@click.option("--prompt-tokens", type=COUNT, default=128, metavar="N", help="The length of each prompt.")
@click.option("--output-tokens", type=COUNT, default=64, metavar="N", help="The length of each answer.")
@load_options
def serve(
    requests: int,
    rate: float | None,
    prompt_tokens: int,
    output_tokens: int,
    seed: int,
    chat: bool,
    **load: Any,
) -> None:
    """Measure an endpoint's latencies, throughput and goodput. It exits with 1 if a request failed."""
    from pdmesh.bench.requests import synthetic

    to_send = synthetic(requests, rate, prompt_tokens, output_tokens, seed=seed, chat=chat)
    run_load(to_send, requests, paced=rate is not None, **load)
