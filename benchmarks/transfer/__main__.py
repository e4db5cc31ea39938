"""Print the comparison, and with --chart draw it. `make bench` runs this in its own network namespace."""

import argparse
import json
import socket
import statistics
import subprocess
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.transfer.chart import bars
from benchmarks.transfer.contenders import ON_ONE_HOST, OVER_TCP
from benchmarks.transfer.pair import LLAMA, SCATTERED, Case, Contender, Sample, race
from pdmesh.bench.link import limits
from pdmesh.bench.link.workload import layout_of
from pdmesh.data.memory import allocate

SMALL = Case("1 MiB, ms", SCATTERED.layout, blocks=1, repeats=40)
BUSY = replace(SCATTERED, name="32 KiB, busy", busy=True)
CASES = {
    "4k": Case("4 KiB", layout_of(4 << 10, layers=1), blocks=65536),
    "32k": SCATTERED,
    "256k": Case("256 KiB", layout_of(256 << 10), blocks=32),
    "llama": LLAMA,
    "many": Case("64 loads", SCATTERED.layout, blocks=4, requests=64),
    "busy": BUSY,
    "small": SMALL,
    "key": replace(SMALL, name="1 MiB by key, ms", by_key=True),
}
# benchmarks/isolated forces cubic on the first of these, and leaves the machine's default on the second.
CUBIC, DEFAULT = "127.0.0.1", "127.0.0.2"

Results = dict[str, dict[str, Sample]]  # by contender, with ours first, and by case


class Column(NamedTuple):
    title: str
    case: Case
    figure: Callable[[Sample], float]
    is_speed: bool  # otherwise it is a cost


def iperf3(host: str) -> float:
    """GB/s of one stream, sent with no copy."""
    server = ["iperf3", "--server", "--one-off", "--forceflush", "--bind", host]
    client = ["iperf3", "--client", host, "--bind", host, "-Z", "-R", "-t", "1", "--json"]
    with subprocess.Popen(server, stdout=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout if "listening" in line)
            report = json.loads(subprocess.check_output(client))
        finally:
            process.kill()
    return report["end"]["sum_received"]["bits_per_second"] / 8e9


def speed(case: Case, sample: Sample) -> float:
    return case.nbytes / sample.seconds / 1e9


def columns_of(cases: list[Case]) -> list[Column]:
    columns = [
        Column(case.name, case, lambda sample: sample.seconds * 1000, False)
        if case.nbytes == SMALL.nbytes
        else Column(case.name, case, lambda sample, case=case: speed(case, sample), True)
        for case in cases
    ]
    gigabytes = SCATTERED.nbytes / 1e9
    costs = [
        Column("CPU s/GB", SCATTERED, lambda sample: sample.cpu_seconds / gigabytes, False),
        Column("Busy threads' loss, s/GB", BUSY, lambda sample: sample.lost_seconds / gigabytes, False),
    ]
    return columns + [cost for cost in costs if cost.case in cases]


def table(results: Results, columns: list[Column], ceilings: dict[str, float]) -> str:
    """Markdown. A lead is over the peer that is best in that column."""
    figures = {
        name: [column.figure(samples[column.case.name]) for column in columns]
        for name, samples in results.items()
    }
    rows = [["GB/s", *(column.title for column in columns)], ["---"] * (len(columns) + 1)]
    rows += [[name, *(f"{figure:.2f}" for figure in row)] for name, row in figures.items()]
    ours = next(iter(figures.values()))
    if peers := [row for name, row in figures.items() if not name.startswith("pdmesh")]:
        leads = [
            mine / max(theirs) if column.is_speed else min(theirs) / mine
            for column, mine, *theirs in zip(columns, ours, *peers, strict=True)
        ]
        rows.append(["pdmesh's lead", *(f"{lead:.2f}" for lead in leads)])
    for name, limit in ceilings.items():
        shares = [f"{mine / limit:.2f}" * column.is_speed for column, mine in zip(columns, ours, strict=True)]
        rows.append([f"pdmesh ÷ {name} ({limit:.2f} GB/s)", *shares])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def best_of_each_library(results: Results, case: Case) -> dict[str, float]:
    best = {}
    for name, samples in results.items():
        library = name.split()[0]
        best[library] = max(best.get(library, 0), speed(case, samples[case.name]))
    return best


def compare(
    contenders: list[Contender], cases: list[Case], rounds: int, ceilings: dict[str, Callable[[], float]]
) -> tuple[Results, dict[str, float]]:
    """Race them, and measure the ceilings after each case."""
    taken = []
    results = race(contenders, cases, rounds, lambda: taken.append([each() for each in ceilings.values()]))
    return results, dict(zip(ceilings, map(statistics.median, zip(*taken, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="by default, all")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=[contender.name for contender in OVER_TCP + ON_ONE_HOST],
        help="only these, and no ceilings",
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    if len(socket.if_nameindex()) > 1:
        parser.error(
            "Mooncake listens on every interface, so this runs only where lo is alone: use `make bench`"
        )
    if arguments.chart and (arguments.contenders or "32k" not in arguments.cases):
        parser.error("--chart needs every contender, and the case 32k")

    cases = [CASES[name] for name in arguments.cases]
    buffers = [allocate(SCATTERED.nbytes, torch.device("cpu")).fill_(1) for _ in range(2)]
    tcp_ceilings = {"iperf3 -Z": lambda: iperf3(DEFAULT), "iperf3 -Z, cubic": lambda: iperf3(CUBIC)}
    groups = [
        ("Over TCP", OVER_TCP, tcp_ceilings),
        ("On one host", ON_ONE_HOST, {"memcpy": lambda: limits.memcpy(*buffers)}),
    ]
    chart = {}
    for title, contenders, measures in groups:
        if arguments.contenders:
            contenders, measures = [each for each in contenders if each.name in arguments.contenders], {}
        if not contenders:
            continue
        results, ceilings = compare(contenders, cases, arguments.rounds, measures)
        print(table(results, columns_of(cases), ceilings), end="\n\n", flush=True)
        if arguments.chart:
            chart[title] = best_of_each_library(results, SCATTERED)
            highest = max(ceilings, key=ceilings.get)
            chart[title][f"limit: {highest}"] = ceilings[highest]
    if arguments.chart:
        arguments.chart.write_text(bars("GB/s, moving 256 MiB in scattered 32 KiB pieces", chart))


if __name__ == "__main__":
    main()
