"""Kills, stops, partitions, restarts, dead data ports, slow links and bursts, several at once.

One decode node is always spared, and so are its links to the routers. A request may therefore fail only if
its own router was killed, stopped or restarted while it ran.
"""

import asyncio
import signal
import sys
import time
from collections import Counter
from typing import NamedTuple

from tests.chaos.daemons import DATA_PORT, READY_SECONDS, Daemon

OUTAGES = ("kill", "stop", "restart")  # unlike these, a partition leaves a router to its clients
BAD_LINKS = ("dead port", "slow link")
BURSTS = ("identical burst", "distinct burst")
KINDS = (*OUTAGES, "partition", *BAD_LINKS, *BURSTS)
AT_ONCE = 4
# Most last on either side of the daemons' time-outs, which are 2 s. A link's rate takes longer to measure.
SECONDS = dict.fromkeys(KINDS, (0.1, 4)) | {"dead port": (1, 8), "slow link": (8, 16)}


class Fault(NamedTuple):
    kind: str
    victim: Daemon | None  # a burst has none
    seconds: float
    others: list[Daemon]  # those that a partition cuts it from
    megabits: int  # a second, of a slow link
    spared: Daemon

    def __str__(self):
        return f"{self.kind}, {self.seconds:.1f} s" + (f": {self.victim.name}" if self.victim else "")

    @property
    def target(self):
        """No two open faults have the same. So a node may be killed behind a dead port."""
        return self.victim, self.kind in BAD_LINKS


def schedule(draw, daemons):
    """The seed decides the faults and their order, though not which requests they meet."""
    decodes = [daemon for daemon in daemons if daemon.role == "decode"]
    while True:
        spared = draw.choice(decodes)
        for kind in draw.sample(KINDS, len(KINDS)):
            victim = _victim(draw, kind, [daemon for daemon in daemons if daemon is not spared])
            kept = (victim, spared) if victim and victim.role == "router" else (victim,)
            others = [daemon for daemon in daemons if daemon not in kept]
            others = others if draw.random() < 0.5 else draw.sample(others, draw.randint(1, len(others)))
            yield Fault(kind, victim, draw.uniform(*SECONDS[kind]), others, draw.randint(8, 40), spared)


def _victim(draw, kind, daemons):
    if kind in BURSTS:
        return None
    if kind in BAD_LINKS:  # a decode node is read too, but only for its cached prefixes
        weights = {"prefill": 4, "decode": 1, "router": 0}
        return draw.choices(daemons, [weights[daemon.role] for daemon in daemons])[0]
    return draw.choice(daemons)


class Faults:
    def __init__(self, daemons, strain, burst):
        self.made = Counter()
        self._routers = [daemon for daemon in daemons if daemon.role == "router"]
        self._strain, self._burst = strain, burst
        self._open = {}  # by task

    def dead_ports(self):
        return [fault for fault in self._open.values() if fault.kind == "dead port"]

    async def make(self, faults, enough):
        """Return when there have been `enough`, and all have healed."""
        spared = None
        async with asyncio.TaskGroup() as tasks:
            for fault in faults:
                if enough():
                    break
                if fault.spared is not spared:
                    spared = fault.spared
                    await self._hand_over(spared)
                while self._must_wait(fault):
                    await asyncio.wait(self._open, return_when=asyncio.FIRST_COMPLETED)
                self.made[fault.kind] += 1
                self._open[tasks.create_task(self._suffer(fault))] = fault
                await asyncio.sleep(fault.seconds / 8)

    def _must_wait(self, fault):
        return len(self._open) >= AT_ONCE or any(
            other.target == fault.target or (other.victim in self._routers and fault.victim in self._routers)
            for other in self._open.values()
        )

    async def _hand_over(self, spared):
        """The node that was spared until now still is, until both routers can see this one."""
        while self._open:
            await asyncio.wait(self._open)
        async with asyncio.timeout(READY_SECONDS):
            for router in self._routers:
                while "blocks" not in (await router.nodes()).get(spared.name, {}):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)

    async def _suffer(self, fault):
        print(time.strftime("%X"), fault, file=sys.stderr)
        if fault.kind in BURSTS:
            await self._burst(fault.seconds, identical=fault.kind == "identical burst")
        else:
            with self._strain.harming(fault.victim):
                await (self._take_out if fault.kind in OUTAGES else self._harm_network)(fault)
        del self._open[asyncio.current_task()]

    async def _take_out(self, fault):
        victim = fault.victim
        assert victim.process.returncode is None, f"{victim.name} ended by itself: see {victim.log}"
        with self._strain.outages[victim].spell():
            match fault.kind:
                case "stop":
                    victim.process.send_signal(signal.SIGSTOP)
                    await asyncio.sleep(fault.seconds)
                    victim.process.send_signal(signal.SIGCONT)
                    return
                case "kill":
                    await victim.kill()
                    await asyncio.sleep(fault.seconds / 2)
                case "restart":
                    victim.process.terminate()
                    status = await asyncio.wait_for(victim.process.wait(), READY_SECONDS)
                    assert status == 0, f"{victim.name} answered SIGTERM with {status}: see {victim.log}"
            await victim.start()
            await victim.ready()

    async def _harm_network(self, fault):
        host, others = fault.victim.host, [other.host for other in fault.others]
        match fault.kind:
            case "partition":
                await host.cut(others)
                await asyncio.sleep(fault.seconds)
                await host.mend(others)
            case "dead port":
                await host.cut_port(DATA_PORT)
                await asyncio.sleep(fault.seconds)
                await host.mend_port(DATA_PORT)
            case "slow link":
                await host.slow_down(f"{fault.megabits}mbit")
                await asyncio.sleep(fault.seconds)
                await host.speed_up()
