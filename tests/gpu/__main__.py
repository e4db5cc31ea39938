"""Runs the parts of the suite within a time limit, and prints the report."""

import argparse
import os
import platform
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu import machine, packages
from tests.gpu.parts import PARTS, REHEARSAL
from tests.gpu.results import cause_of, run_part

RESERVE = 0.07  # of the time, for each part still to come, whatever an earlier one does
SHOWN_FAILURES, SHOWN_LINES = 3, 25  # of each part; the logs have the rest
NEVER_RUN = [
    "two GPUs, or two hosts: docs/operate/gpus.md has the commands",
    "vLLM and SGLang themselves",
    "tests marked lazy_gpu_only, which need a device that fails or waits on demand",
]


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--device", default="cuda:0", help=f"or {REHEARSAL}, to rehearse with no GPU")
    parser.add_argument("--logs", type=Path, default=packages.ROOT / "build/gpu")
    parser.add_argument("--seconds", type=float, default=540)
    options = parser.parse_args()
    deadline, logs = time.monotonic() + options.seconds, options.logs.resolve()
    names = options.parts or list(PARTS)
    if unknown := set(names) - PARTS.keys():
        parser.error(f"no part is called {', '.join(sorted(unknown))}; there are {', '.join(PARTS)}")
    if obstacle := machine.obstacle(options.device):
        return obstacle
    where = machine.describe(options.device)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a part's process is stopped too
    os.chdir(packages.ROOT)
    logs.mkdir(parents=True, exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory() as supplied:
        if complaint := packages.supply(supplied):
            return complaint
        environment = environment_for(options.device, supplied)
        for later, name in zip(reversed(range(len(names))), names, strict=True):
            seconds = deadline - time.monotonic() - later * RESERVE * options.seconds
            results[name] = run_part(PARTS[name], logs / name, environment, seconds)
            print(*tracebacks(results[name]), line_of(name, results[name]), sep="\n", flush=True)
    text = report(where, results, logs)
    (logs / "report.txt").write_text(f"{text}\n")
    print(f"\n{text}")
    return 0 if all(each.ok for each in results.values()) else 1


def environment_for(device, supplied):
    """pdmesh runs from the tree, with none of the machine's pytest plugins or pdmesh settings."""
    paths = [str(packages.ROOT), supplied, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {name: value for name, value in os.environ.items() if not name.startswith("PDMESH_")} | {
        "TEST_GPU": device,
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        # By default torch's 32 streams share 8 queues, so a probe would hold up streams beside its own.
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",
        "TORCH_DISABLE_NATIVE_JIT": "1",  # as in the image
    }


def tracebacks(results):
    for test, text in list(results.failures.items())[:SHOWN_FAILURES]:
        yield from (f"--- {test}", *text.splitlines()[-SHOWN_LINES:])


def line_of(name, results):
    counts = {"passed": results.passed, "failed": len(results.failures), "not reached": results.unreached}
    tally = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    verdict = "ok" if results.ok else "FAILED"
    return f"{verdict:7}{name:9}{PARTS[name].title:40}{results.seconds:4.0f} s  {tally}"


def report(where, results, logs):
    lines = [f"pdmesh on {where}, Python {platform.python_version()}", ""]
    for name, each in results.items():
        lines.append(line_of(name, each))
        by_cause = {}
        for test, text in each.failures.items():
            by_cause.setdefault(cause_of(text)[:200], []).append(test)
        for cause, (test, *more) in by_cause.items():
            lines += [f"         {test}" + f", and {len(more)} more" * bool(more), f"           {cause}"]
    speeds = [line for each in results.values() for line in each.speeds]
    not_run = [line for each in results.values() for line in each.not_run]
    not_run += [f"{name}: not asked for" for name in PARTS if name not in results]
    for heading, entries in ("Speeds", speeds), ("Not run", not_run + NEVER_RUN):
        lines += ["", heading, *(f"  {entry}" for entry in dict.fromkeys(entries))] if entries else []
    failed = [name for name, each in results.items() if not each.ok]
    passed = sum(each.passed for each in results.values())
    verdict = f"FAILED: {', '.join(failed)}" if failed else f"All {passed} tests passed"
    return "\n".join([*lines, "", f"{verdict}. The logs and this report are in {logs}."])


if __name__ == "__main__":
    sys.exit(main())
