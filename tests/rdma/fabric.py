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
    """The wire between two interfaces, whose addresses end in 1 and 2. Faults are on the owner's side."""

    def __init__(self, reader="rdma0", owner="rdma1", network="192.0.2"):
        self._owner = owner
        # Pin the neighbours, so that it is RDMA that meets the fault, and not ARP.
        for here, there, host in (reader, owner, 2), (owner, reader, 1):
            mac = Path(f"/sys/class/net/{there}/address").read_text()
            run(f"ip neighbour replace {network}.{host} dev {here} lladdr {mac} nud permanent")

    def shape(self, how):
        run(f"tc qdisc replace dev {self._owner} root netem limit 100000 {how}")

    def mend(self):
        """Drops whatever is queued."""
        if "netem" in run(f"tc qdisc show dev {self._owner}"):
            run(f"tc qdisc del dev {self._owner} root")

    def carried(self):
        """The bytes that the owner has sent so far."""
        return int(Path(f"/sys/class/net/{self._owner}/statistics/tx_bytes").read_text())

    def queued(self):
        return json.loads(run(f"tc -s -j qdisc show dev {self._owner}"))[0]["qlen"]

    async def emptied(self):
        await until(lambda: not self.queued())


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextlib.contextmanager
def second_rail():
    """Two more devices, rxe2 for readers and rxe3 for owners, on a subnet with no route to the first.

    Whoever has opened one must close it first, or its removal waits for ever.
    """
    rules = [
        "pref 12 iif lo from 198.51.100.1 to 198.51.100.2 lookup 101",
        "pref 13 iif lo from 198.51.100.2 to 198.51.100.1 lookup 101",
        "pref 14 from 192.0.2.0/24 to 198.51.100.0/24 unreachable",
        "pref 15 from 198.51.100.0/24 to 192.0.2.0/24 unreachable",
    ]
    ip(
        "link add rdma2 mtu 9000 type veth peer name rdma3 mtu 9000",
        "address add 198.51.100.1/24 dev rdma2",
        "address add 198.51.100.2/24 dev rdma3",
        "link set rdma2 up",
        "link set rdma3 up",
        "route add 198.51.100.2 dev rdma2 table 101",
        "route add 198.51.100.1 dev rdma3 table 101",
        *(f"rule add {rule}" for rule in rules),
    )
    try:
        wire = Wire("rdma2", "rdma3", "198.51.100")
        for number in 2, 3:
            run(f"rdma link add rxe{number} type rxe netdev rdma{number}")
        yield wire
    finally:
        for number in 2, 3:
            run(f"rdma link delete rxe{number}")
        ip("link delete rdma2", *(f"rule delete {rule}" for rule in rules))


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
