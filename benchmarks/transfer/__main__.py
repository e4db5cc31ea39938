"""Print the comparison, and with --chart draw it. `make bench` runs this in its own network namespace."""

import argparse
import asyncio
import socket
import statistics
from pathlib import Path

import torch

from benchmarks.transfer.chart import bars
from benchmarks.transfer.contenders import ON_ONE_HOST, OVER_TCP
from benchmarks.transfer.pair import LLAMA, SCATTERED, Case, Sample, race
from pdmesh import KVPool
from pdmesh.address import Address
from pdmesh.bench.link import limits
from pdmesh.bench.link.workload import layout_of
from pdmesh.config.schema import TransferConfig
from pdmesh.data.memory import allocate

SMALL = Case("1 MiB request, ms", SCATTERED.layout, blocks=1, repeats=40)
CASES = [
    Case("4 KiB", layout_of(4 << 10), blocks=2048),
    SCATTERED,
    Case("256 KiB", layout_of(256 << 10), blocks=32),
    LLAMA,
    Case("64 loads at once", SCATTERED.layout, blocks=4, requests=64),
    SMALL,
]


async def iperf3() -> float:
    listen, config = limits.free_port(Address("127.0.0.1", 0)), TransferConfig()
    pool = KVPool(SCATTERED.layout, 1)
    async with limits.running(limits.server_command("iperf3", listen, config, pool)):
        return await limits.measure("iperf3", listen, config, pool)


def speed(case: Case, sample: Sample) -> float:
    return case.nbytes / sample.seconds / 1e9


def table(results: dict[str, dict[str, Sample]], limit_name: str, limit: float) -> None:
    """Markdown. The first contender is ours."""
    rows = [["GB/s", *(case.name for case in CASES), "CPU s/GB at 32 KiB"], ["---"] * (len(CASES) + 2)]
    for name, samples in results.items():
        figures = [samples[c.name].seconds * 1000 if c is SMALL else speed(c, samples[c.name]) for c in CASES]
        figures.append(samples[SCATTERED.name].cpu_seconds / SCATTERED.nbytes * 1e9)
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    ours, *peers = results.values()
    leads = [min(peer[case.name].seconds for peer in peers) / ours[case.name].seconds for case in CASES]
    rows.append(["pdmesh's speed ÷ the best peer's", *(f"{lead:.2f}" for lead in leads), ""])
    shares = ["" if case is SMALL else f"{speed(case, ours[case.name]) / limit:.2f}" for case in CASES]
    rows.append([f"pdmesh's speed ÷ {limit_name} ({limit:.2f} GB/s)", *shares, ""])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows), end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    if len(socket.if_nameindex()) > 1:
        parser.error(
            "Mooncake listens on every interface, so this runs only where lo is alone: use `make bench`"
        )

    buffers = [allocate(SCATTERED.nbytes, torch.device("cpu")).fill_(1) for _ in range(2)]
    groups = [
        ("Over TCP", OVER_TCP, "iperf3 -Z", lambda: asyncio.run(iperf3())),
        ("On one host", ON_ONE_HOST, "memcpy", lambda: limits.memcpy(*buffers)),
    ]
    chart = {}
    for title, contenders, limit_name, measure in groups:
        taken = []
        results = race(contenders, CASES, arguments.rounds, lambda: taken.append(measure()))  # noqa: B023
        limit = statistics.median(taken)
        table(results, limit_name, limit)
        chart[title] = {name: speed(SCATTERED, samples[SCATTERED.name]) for name, samples in results.items()}
        chart[title][f"limit: {limit_name}"] = limit
    if arguments.chart:
        arguments.chart.write_text(bars("GB/s, moving 256 MiB in scattered 32 KiB pieces", chart))


if __name__ == "__main__":
    main()
