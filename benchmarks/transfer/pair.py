"""An owner and a reader in two processes, and the one way in which every contender is timed."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import torch
import uvloop

from benchmarks.transfer.busy_thread import BusyThread
from pdmesh import KVLayout, KVPool
from pdmesh.bench.link.workload import TransferRequest, check, draw, fill, layout_of
from pdmesh.data.memory import allocate

MEMORY_BYTES = 768 << 20


@dataclass(frozen=True)
class Case:
    name: str
    layout: KVLayout
    blocks: int  # in one request
    requests: int = 1  # at once
    repeats: int = 1  # in one round, of which the median counts
    busy: bool = False  # beside a thread that spins in Python at each end
    by_key: bool = False  # the reader gets a key in place of a ticket, if the contender has keys

    @property
    def nbytes(self) -> int:
        return self.requests * self.blocks * self.layout.block_bytes

    @property
    def pool_blocks(self) -> int:
        return MEMORY_BYTES // self.layout.block_bytes


SCATTERED = Case("32 KiB", layout_of(32 << 10), blocks=256)
LLAMA = Case("Llama-3-8B, 4k tokens", KVLayout(layers=32, kv_heads=8, head_dim=128), blocks=256)


class End:
    """One process of a contender. `pipe` leads to the other, and is the only way that a ticket travels."""

    case: Case  # that is being timed

    def __init__(self, memory: torch.Tensor, pipe: Connection, *, owner: bool, **options: object) -> None:
        self.memory, self.pipe, self.owner, self.options = memory, pipe, owner, options
        self.delays: list[float] = []  # of the event loop in the last transfer, if this end watches it

    def swap(self, message: object) -> object:
        self.pipe.send(message)
        return self.pipe.recv()

    async def start(self) -> None:
        """Once: what a server does at start-up."""

    async def prepare(self, pool: KVPool) -> None:
        """Once for each layout, outside the time. `pool` is a view of `memory`."""
        self.pool = pool

    async def give(self, requests: list[TransferRequest]) -> None:
        """Offer each request's `blocks`, and return once they are free again."""
        raise NotImplementedError

    async def take(self, requests: list[TransferRequest]) -> None:
        """Receive the tickets, fill each request's `into`, and release."""
        raise NotImplementedError


@dataclass(frozen=True)
class Contender:
    name: str
    end: type[End]
    options: dict[str, object] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    seconds: float  # from the start of the offer until both ends are done
    cpu_seconds: float  # of both processes
    lost_seconds: float  # by both busy threads
    delays: list[float]


class Turn(NamedTuple):
    """One end's part in one transfer."""

    began: float
    ended: float
    cpu_seconds: float
    lost_seconds: float
    delays: list[float]


def median(samples: list[Sample]) -> Sample:
    return Sample(
        statistics.median(sample.seconds for sample in samples),
        statistics.median(sample.cpu_seconds for sample in samples),
        statistics.median(sample.lost_seconds for sample in samples),
        [delay for sample in samples for delay in sample.delays],
    )


def race(
    contenders: list[Contender], cases: list[Case], rounds: int, between: Callable[[], None] = lambda: None
) -> dict[str, dict[str, Sample]]:
    """Medians by contender and case. Within a round all get the same blocks; round 0 only warms up."""
    with contextlib.ExitStack() as stack:
        pairs = [stack.enter_context(contextlib.closing(Pair(contender))) for contender in contenders]
        results = {pair.name: {} for pair in pairs}
        for case in cases:
            print(f"{case.name} ...", file=sys.stderr)
            samples = [[pair.run(case, seed) for pair in pairs] for seed in range(rounds + 1)]
            for pair, taken in zip(pairs, zip(*samples[1:], strict=True), strict=True):
                results[pair.name][case.name] = median(taken)
            between()
    return results


class Pair:
    """It is stopped between its turns, since some contenders spin while they wait."""

    def __init__(self, contender: Contender) -> None:
        context = multiprocessing.get_context("spawn")
        self.name = contender.name
        self._orders, self._processes = [], []
        for owner, pipe in zip((True, False), context.Pipe(), strict=True):
            ours, theirs = context.Pipe()
            process = context.Process(target=_main, args=(contender, owner, pipe, theirs), daemon=True)
            process.start()
            self._orders.append(ours)
            self._processes.append(process)
        self._replies()

    def run(self, case: Case, seed: int) -> Sample:
        self._signal(signal.SIGCONT)
        for orders in self._orders:
            orders.send((case, seed))
        samples = []
        for owner, reader in zip(*self._replies(), strict=True):
            seconds = max(owner.ended, reader.ended) - owner.began
            cpu, lost = owner.cpu_seconds + reader.cpu_seconds, owner.lost_seconds + reader.lost_seconds
            samples.append(Sample(seconds, cpu, lost, owner.delays + reader.delays))
        return median(samples)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        for process in self._processes:
            process.join()

    def _replies(self) -> list[list[Turn]]:
        replies = {}
        while len(replies) < 2:
            for orders in wait(self._orders, timeout=300) or [None]:
                replies[orders] = orders.recv() if orders else "no reply"
                if isinstance(replies[orders], str):
                    raise RuntimeError(f"{self.name}: {replies[orders]}")
        self._signal(signal.SIGSTOP)
        return [replies[orders] for orders in self._orders]

    def _signal(self, number: int) -> None:
        for process in self._processes:
            os.kill(process.pid, number)


def _main(contender: Contender, owner: bool, pipe: Connection, orders: Connection) -> None:
    os.environ.update(contender.environment)
    try:
        memory = allocate(MEMORY_BYTES, torch.device("cpu")).zero_()
        uvloop.run(_serve(contender.end(memory, pipe, owner=owner, **contender.options), orders))
    except BaseException:
        orders.send(traceback.format_exc())


async def _serve(end: End, orders: Connection) -> None:
    await end.start()
    orders.send([])
    pool = None
    while True:
        case, seed = orders.recv()
        end.case = case
        if not pool or pool.layout != case.layout:
            shape = (case.layout.layers, case.pool_blocks, case.layout.kv_heads, -1)
            pool = KVPool.wrap(case.layout, end.memory.view(shape).unbind())
            fill(pool) if end.owner else end.memory.zero_()
            await end.prepare(pool)
        turns = []
        for repeat in range(case.repeats):
            requests = draw(case.pool_blocks, case.blocks, seed * 1000 + repeat, case.requests)
            turns.append(await _turn(end, requests))
            if not end.owner:
                for request in requests:
                    check(pool, request)
        orders.send(turns)


async def _turn(end: End, requests: list[TransferRequest]) -> Turn:
    if end.case.busy:
        end.swap("idle")  # so that neither thread's own rate is taken beside the other end's work
    with BusyThread() if end.case.busy else contextlib.nullcontext() as thread:
        end.pipe.recv() if end.owner else end.pipe.send("waiting")
        lost = thread.lost_seconds() if thread else 0
        cpu, began = time.process_time(), time.perf_counter()  # one clock for all processes
        await (end.give if end.owner else end.take)(requests)
        ended, cpu = time.perf_counter(), time.process_time() - cpu
        lost = thread.lost_seconds() - lost if thread else 0
        if thread:
            end.swap("done")  # each thread spins until both ends are done
    return Turn(began, ended, cpu, lost, end.delays)
