"""`pdmesh replay`."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import click

from pdmesh.cli.bench.load import WORDS, load_options, run_load
from pdmesh.cli.bench.options import trace_options

CHECKED_ROWS = 50_000  # of a file, before the first request leaves: that takes a second or two


@click.command(context_settings={"show_default": True})
@trace_options
@load_options
def replay(
    trace: str,
    speed: float,
    input_scale: float,
    output_scale: float,
    requests: int | None,
    seed: int,
    chat: bool,
    **load: Any,
) -> None:
    """Play a trace against an OpenAI endpoint.

    It keeps the trace's timing and its prefix sharing.
    TRACE is Mooncake's JSON lines or Azure's CSV, gzipped or not, or - for standard input.
    It exits with 1 if a request failed.
    """
    from pdmesh.bench.driver import TimedRequest
    from pdmesh.planner.traces import Entry, read_trace, scaled, token_ids

    def entries() -> Iterator[Entry]:
        rows = itertools.islice(read_trace(trace), requests)
        return scaled(rows, speed=speed, input_scale=input_scale, output_scale=output_scale)

    def call(entry: Entry) -> TimedRequest:
        if not chat:
            return TimedRequest(entry.at, token_ids(entry, seed), entry.output_length)
        words = [WORDS[number] for number in token_ids(entry, seed, range(len(WORDS)))]
        return TimedRequest(entry.at, " ".join(words), entry.output_length)

    total, path = requests, os.path.expanduser(trace)
    if trace != "-" and (os.path.isfile(path) or not os.path.exists(path)):  # a pipe can be read only once
        checked = sum(1 for _ in itertools.islice(entries(), CHECKED_ROWS))
        total = checked if checked < CHECKED_ROWS else requests
    run_load(map(call, entries()), total, paced=True, **load)
