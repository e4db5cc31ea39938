"""`pdmesh bench serve`."""

import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from pdmesh.cli.bench.load import WORDS, load_options, run_load
from pdmesh.cli.bench.options import COUNT, POSITIVE

if TYPE_CHECKING:
    from pdmesh.bench.driver import TimedRequest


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
    calls = synthetic(requests, rate, prompt_tokens, output_tokens, seed=seed, chat=chat)
    run_load(calls, requests, paced=rate is not None, **load)


def synthetic(
    requests: int,
    rate: float | None,
    prompt_tokens: int,
    output_tokens: int,
    *,
    seed: int,
    chat: bool = False,
) -> Iterator["TimedRequest"]:
    """Random prompts, which share no prefix for a cache to find."""
    from pdmesh.bench.driver import TimedRequest
    from pdmesh.planner.traces.entry import TOKEN_IDS

    generator, at = random.Random(seed), 0.0
    for _ in range(requests):
        if chat:
            yield TimedRequest(at, " ".join(generator.choices(WORDS, k=prompt_tokens)), output_tokens)
        else:
            yield TimedRequest(at, generator.choices(TOKEN_IDS, k=prompt_tokens), output_tokens)
        at += generator.expovariate(rate) if rate else 0
