"""How well a plan predicts a real mesh: `python -m benchmarks.planner [FLAGS]`, on a quiet machine.

It runs the commands that a user would: `bench profile`, `up`, and then `plan` and `replay` at three loads.
Each prediction is made before its replay. FLAGS, such as --model or --set, go to `bench profile` and `up`.
"""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

PDMESH = [sys.executable, "-m", "pdmesh"]
LOADS = (0.3, 0.5, 0.7)  # the share of the time that the prefill node is busy
REQUESTS = 24
SCALE = ["--input-scale", "0.125"]  # a hash id then stands for 64 tokens
TARGET = 0.2


def write_trace(path: Path) -> None:
    """Poisson arrivals, with prompts of 64 to 192 tokens. Every fourth starts as an earlier one did."""
    draw, at, rows = random.Random(0), 0.0, []
    for number in range(REQUESTS):
        length = draw.randint(512, 1536)
        ids = [10 * number + run for run in range(-(-length // 512))]
        if number % 4 == 3:
            ids[0] = draw.choice(rows)["hash_ids"][0]
        sizes = {"input_length": length, "output_length": draw.randint(16, 32)}
        rows.append({"timestamp": round(at), **sizes, "hash_ids": ids})
        at += draw.expovariate(1 / 1000)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def pdmesh(*arguments: object) -> dict:
    return json.loads(subprocess.check_output([*PDMESH, *map(str, arguments), "--json"]))


@contextlib.contextmanager
def mesh(flags: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    ports = ["--port", str(port), "--set", "node.control_port=0"]
    with subprocess.Popen([*PDMESH, "up", *ports, *flags], stdout=sys.stderr) as up:
        try:
            while up.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.5)
            yield url
        finally:
            up.terminate()


def main(flags: list[str]) -> None:
    threads = max(1, len(os.sched_getaffinity(0)) // 2)  # `up` gives each of the two nodes half the cores
    flags = ["--set", "cache.blocks=1024", *flags]
    with tempfile.TemporaryDirectory() as folder:
        trace, profile = Path(folder, "trace.jsonl"), Path(folder, "profile.json")
        write_trace(trace)
        pdmesh(
            "bench", "profile", "-o", profile, "--seconds", 45, "--set", f"model.threads={threads}", *flags
        )
        print(profile.read_text(), file=sys.stderr)
        plan = ["plan", trace, *SCALE, "--profile", profile]
        whole = pdmesh(*plan)
        work = whole["busy"]["prefill"]["mean"] * whole["seconds"]
        span = json.loads(trace.read_text().splitlines()[-1])["timestamp"] / 1000
        rows, worst = [], 0.0
        with mesh(flags) as url:
            pdmesh("replay", trace, *SCALE, "--url", url, "--requests", 2, "--seed", len(LOADS))  # to warm up
            for seed, load in enumerate(LOADS):  # another seed gives other prompts, so the cache starts cold
                speed = ["--speed", load * span / work]
                predicted = pdmesh(*plan, *speed)
                measured = pdmesh("replay", trace, *SCALE, *speed, "--url", url, "--seed", seed)
                cells = [f"{load:.0%}", f"{REQUESTS * load / work:.2f}"]
                for name in ("ttft_ms", "gap_ms"):
                    ours, real = predicted[name]["p50"], measured[name]["p50"]
                    cells += [f"{ours:,.0f}", f"{real:,.0f}", f"{ours / real - 1:+.0%}"]
                    worst = max(worst, abs(ours / real - 1))
                rows.append([*cells, f"{predicted['cached_tokens']} and {measured['cached_tokens']}"])
    heads = ["Prefill's load", "Requests/s", "TTFT planned, ms", "Measured", "Error"]
    heads += ["Gap planned, ms", "Measured", "Error", "Cached tokens, planned and measured"]
    for row in (heads, ["---"] * len(heads), *rows):
        print(f"| {' | '.join(row)} |")
    print(f"\nThe worst error of a median is {worst:.0%}; the target is {TARGET:.0%}.")


if __name__ == "__main__":
    main(sys.argv[1:])
