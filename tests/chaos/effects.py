"""Proof that the faults bit, from the nodes' own counters."""

import asyncio
from collections import Counter

from tests.chaos.daemons import CONTROL_PORT

EFFECTS = (
    "links down at a dead port",
    "link_down detours",
    "slow_link detours",
    "spare_used detours",
    "shed by max_waiting",
    "shed by max_wait_seconds",
    "staged leases read",
    "staged MiB received",
)


class Effects:
    """A node's counters die with it, so the last that was seen of each of its lives is kept."""

    def __init__(self, routers, staged, dead_ports):
        self._routers, self._staged, self._dead_ports = routers, staged, dead_ports
        self._lives = {}
        self._dead_links = set()

    async def watch(self, enough):
        while not enough():
            for listed in await asyncio.gather(*(router.nodes() for router in self._routers)):
                for status in listed.values():
                    if "blocks" in status:
                        self._note(status)
            await asyncio.sleep(0.5)

    def counts(self):
        counts = Counter(dict.fromkeys(EFFECTS, 0))
        counts["links down at a dead port"] = len(self._dead_links)
        for status in self._lives.values():
            counts.update({f"{reason} detours": count for reason, count in status["detours"].items()})
            counts.update({f"shed by {limit}": count for limit, count in status["shed"].items()})
            if status["id"] in self._staged:
                counts["staged leases read"] += status["leases_ended"].get("released", 0)
                counts["staged MiB received"] += sum(status["kv_bytes_read"].values()) >> 20
        return counts

    def _note(self, status):
        self._lives[status["id"], status["pid"]] = status
        for fault in self._dead_ports():
            link = status["links"].get(f"{fault.victim.host.address}:{CONTROL_PORT}")
            if link and link["state"] == "down" and "control port" not in link["reason"]:
                self._dead_links.add((status["id"], fault.victim, fault.seconds))
