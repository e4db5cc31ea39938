"""Runs one part to its end, through crashes and hangs, and gathers what came of each test."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field

TEST_SECONDS = 90


@dataclass
class Results:
    """What a part's processes wrote down."""

    found: set[str] = field(default_factory=set)
    begun: list[str] = field(default_factory=list)
    ended: set[str] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)  # the traceback of each test or file
    speeds: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)  # what a test found that this machine lacks, and why
    seconds: float = 0

    @classmethod
    def read(cls, events):
        results = cls()
        for kind, test, text in map(json.loads, events.read_text().splitlines()):
            if kind == "failed":
                results.failures.setdefault(test, text)
            else:
                add, value = {
                    "found": (results.found.add, test),
                    "began": (results.begun.append, test),
                    "ended": (results.ended.add, test),
                    "speed": (results.speeds.append, text),
                    "not run": (results.not_run.append, text),
                }[kind]
                add(value)
        return results

    @property
    def passed(self):
        return len(self.ended - self.failures.keys())

    @property
    def unreached(self):
        return len(self.found - set(self.begun))

    @property
    def ok(self):
        return bool(self.passed) and not self.failures and not self.unreached


def cause_of(traceback):
    """The first line of the last exception, or else the first line."""
    errors = re.findall(r"(?:^E .*\n?)+", traceback, re.M) or [traceback]
    return errors[-1].partition("\n")[0].removeprefix("E ").strip()


def run_part(part, stem, environment, seconds):
    """Its output goes to `stem`.log. A process that ends early is followed by one for the rest."""
    events, log, began = stem.with_suffix(".events"), stem.with_suffix(".log"), time.monotonic()
    events.write_text("")
    log.write_text("")
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--continue-on-collection-errors"]
    command += ["-m", "", "-p", "no:cacheprovider", f"--events={events}", *["--twice"] * part.twice]
    command += ["-p", "pytest_asyncio.plugin", "-p", "pytest_timeout", "-p", "tests.gpu.plugin"]
    # No signal handler runs while the main thread waits inside CUDA. This method prints stacks, and exits.
    command += [f"--timeout={TEST_SECONDS}", "--timeout-method=thread", *part.paths]
    results, lost = Results(), {}
    while True:
        before, logged = len(results.begun), log.stat().st_size
        status = _run(command, environment, log, began + seconds - time.monotonic())
        results = Results.read(events)
        output = log.read_bytes()[logged:].decode(errors="replace")
        ending = f"{_ending(status, output)}\n{output}"
        lost |= {test: ending for test in results.begun[before:] if test not in results.ended}
        if status is None or not results.unreached or len(results.begun) == before:
            break
    results.failures = lost | results.failures
    if not results.failures and status != 0:
        results.failures[" ".join(part.paths)] = ending
    results.seconds = time.monotonic() - began
    return results


def _ending(status, output):
    if status is None:
        return "the part's time ran out"
    if "+ Timeout +" in output:
        return f"it hung for {TEST_SECONDS} s"
    if status < 0:
        return f"its process died of {signal.Signals(-status).name}"
    return f"pytest ended with status {status}"


def _run(command, environment, log, seconds):
    """The exit status, or None if time ran out. None of the process's group is left to hold the GPU."""
    with log.open("a") as output:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
    try:
        return process.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
