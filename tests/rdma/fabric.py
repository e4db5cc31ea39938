"""The guest's two devices, and the wire between them. Owners use rxe1, so their replies leave by rdma1."""

import asyncio
import contextlib
import json
import subprocess
from pathlib import Path

from pdmesh import KVLayout
from tests.waiting import until

OWNER, READER = {"rdma_device": "rxe1"}, {"rdma_device": "rxe0"}
WIDE = KVLayout(layers=1, kv_heads=8, head_dim=128, dtype="float16")  # 64 KiB a block
SLOW, CUT = "rate 16mbit", "loss 100%"


def run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


class Wire:
    def __init__(self):
        """Pin the neighbours, so that it is RDMA that meets the fault, and not ARP."""
        for here, there, address in ("rdma0", "rdma1", "192.0.2.2"), ("rdma1", "rdma0", "192.0.2.1"):
            mac = Path(f"/sys/class/net/{there}/address").read_text()
            run(f"ip neighbour replace {address} dev {here} lladdr {mac} nud permanent")

    def shape(self, how):
        run(f"tc qdisc replace dev rdma1 root netem limit 100000 {how}")

    def mend(self):
        """Drops whatever is queued."""
        if "netem" in run("tc qdisc show dev rdma1"):
            run("tc qdisc del dev rdma1 root")

    def queued(self):
        return json.loads(run("tc -s -j qdisc show dev rdma1"))[0]["qlen"]

    async def emptied(self):
        await until(lambda: not self.queued())


@contextlib.contextmanager
def link_set(interface, changed, usual):
    run(f"ip link set {interface} {changed}")
    try:
        yield
    finally:
        run(f"ip link set {interface} {usual}")


def verbs_objects():
    """What the kernel counts on each device."""
    return json.loads(run("rdma -j resource show"))


def arrived(pool):
    """How many blocks have begun to arrive in a pool that was zero."""
    return int(pool.layer(0).flatten(1)[:, 0].count_nonzero())


async def in_flight(work, pool):
    """Start `work`, and return its task once some bytes have arrived in `pool`, and others have not."""
    task = asyncio.create_task(work)
    await until(lambda: task.done() or arrived(pool))
    assert not task.done(), task.result()
    assert arrived(pool) < pool.blocks // 2
    return task
