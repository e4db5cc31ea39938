"""Kills, stops, partitions and restarts, several at once.

One decode node is always spared, and so are its links to the routers. A request may therefore fail only if
its own router was killed, stopped or restarted while it ran.
"""

import asyncio
import signal
from collections import Counter
from typing import NamedTuple

from tests.chaos.daemons import READY_SECONDS, Daemon

KINDS = ("kill", "stop", "partition", "restart")
AT_ONCE = 3


class Fault(NamedTuple):
    kind: str
    victim: Daemon
    seconds: float  # on either side of the daemons' time-outs, which are 2 s
    others: list[Daemon]  # those that a partition cuts it from
    spared: Daemon


def schedule(draw, daemons):
    """The seed decides the faults and their order, though not which requests they meet."""
    decodes = [daemon for daemon in daemons if daemon.role == "decode"]
    while True:
        spared = draw.choice(decodes)
        for kind in draw.sample(KINDS * 2, 2 * len(KINDS)):
            victim = draw.choice([daemon for daemon in daemons if daemon is not spared])
            kept = (victim, spared) if victim.role == "router" else (victim,)
            others = [daemon for daemon in daemons if daemon not in kept]
            others = others if draw.random() < 0.5 else draw.sample(others, draw.randint(1, len(others)))
            yield Fault(kind, victim, draw.uniform(0.1, 4), others, spared)


class Faults:
    def __init__(self, daemons):
        self.made = Counter()
        self.outages = Counter()  # of each daemon: begun and ended, so odd while it is out
        self._routers = [daemon for daemon in daemons if daemon.role == "router"]
        self._open = {}  # by victim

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
                    await asyncio.wait(self._open.values(), return_when=asyncio.FIRST_COMPLETED)
                self.made[fault.kind] += 1
                self._open[fault.victim] = tasks.create_task(self._suffer(fault))
                await asyncio.sleep(fault.seconds / 8)

    def _must_wait(self, fault):
        both_routers = fault.victim in self._routers and any(router in self._open for router in self._routers)
        return fault.victim in self._open or len(self._open) >= AT_ONCE or both_routers

    async def _hand_over(self, spared):
        """The node that was spared until now still is, until both routers can see this one."""
        while self._open:
            await asyncio.wait(self._open.values())
        async with asyncio.timeout(READY_SECONDS):
            for router in self._routers:
                while "blocks" not in (await router.nodes()).get(spared.name, {}):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)

    async def _suffer(self, fault):
        victim, hosts = fault.victim, [other.host for other in fault.others]
        assert victim.process.returncode is None, f"{victim.name} ended by itself: see {victim.log}"
        out = fault.kind != "partition"  # clients can still reach a partitioned router
        self.outages[victim] += out
        match fault.kind:
            case "stop":
                victim.process.send_signal(signal.SIGSTOP)
                await asyncio.sleep(fault.seconds)
                victim.process.send_signal(signal.SIGCONT)
            case "partition":
                await victim.host.cut(hosts)
                await asyncio.sleep(fault.seconds)
                await victim.host.mend(hosts)
            case "kill":
                await victim.kill()
                await asyncio.sleep(fault.seconds / 2)
            case "restart":
                victim.process.terminate()
                status = await asyncio.wait_for(victim.process.wait(), READY_SECONDS)
                assert status == 0, f"{victim.name} answered SIGTERM with status {status}: see {victim.log}"
        if fault.kind in ("kill", "restart"):
            await victim.start()
            await victim.ready()
        self.outages[victim] += out
        del self._open[victim]
