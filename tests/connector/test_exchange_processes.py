"""An owner in another process reuses its blocks at each point of a load's exchange."""

import contextlib
import itertools
import subprocess
import sys

import pytest

from pdmesh import Connector, KVPool, LeaseLost, Manifest, Unavailable
from pdmesh.data import iovec, shm
from pdmesh.data.mailbox import Mailbox
from pdmesh.data.tcp.link import TcpLink
from tests.pools import LAYOUT, filled, same
from tests.relay import free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="process_vm_readv is Linux's")

# A restart keeps the pid and both ports. "restart" keeps the pool's addresses too, and "exec" nothing else.
OWNER = """
import asyncio, os, sys
import pdmesh
from tests.pools import filled, refill

async def main(port, data_port):
    pool = filled(seed=1)
    while True:
        async with pdmesh.Connector(pool, listen=f"127.0.0.1:{port}", data_port=int(data_port)) as owner:
            refill(pool, 1)
            print("open", flush=True)
            while (words := (await asyncio.to_thread(sys.stdin.readline)).split()) != ["restart"]:
                if words[0] == "offer":
                    refill(pool, 0)
                    lease = await owner.offer([7, 3], key=words[1])
                    print(lease.manifest.to_bytes().hex(), flush=True)
                    continue
                if words[0] == "exec":
                    os.execv(sys.executable, sys.orig_argv)
                if words[0] == "revoke":
                    lease.cancel()
                else:
                    lease._offer.record.deadline = 0
                    owner._core.owner._expire_when_due(lease._offer)
                await lease.wait()
                refill(pool, 1)
                print("reused", flush=True)

asyncio.run(main(*sys.argv[1:]))
"""
# The call that each point comes before or after. A spliced page may be taken from the pool at any of them.
POINTS = {
    "shm": {
        "before the bytes": (iovec, "read_process", "before"),
        "before the confirmation": (iovec, "read_process", "after"),
        "once confirmed": (Mailbox, "send", "before"),
    },
    "tcp": {
        "before the bytes": (iovec, "receive", "before"),
        "before the confirmation": (TcpLink, "_confirm", "before"),
        "once confirmed": (TcpLink, "_confirm", "after"),
    },
}
KEYS = (f"request-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def tell():
    """Give the owner a command, and wait until it has carried it out."""
    command = [sys.executable, "-c", OWNER, str(free_port()), str(free_port())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:

        def tell(line):
            print(line, file=owner.stdin, flush=True)
            return owner.stdout.readline()

        try:
            assert owner.stdout.readline() == "open\n"
            yield tell
        finally:
            owner.kill()


@pytest.mark.parametrize("way", ["short", "by key", "in slices"])
@pytest.mark.parametrize("point", POINTS["tcp"])
@pytest.mark.parametrize("fault", ["revoke", "lapse", "restart"])
@pytest.mark.parametrize("transport", POINTS)
async def test_a_load_fails_or_has_the_right_bytes(tell, monkeypatch, transport, fault, point, way):
    owner, name, when = POINTS[transport][point]
    call, faults = getattr(owner, name), [fault]

    def at_the_point(*arguments):
        if when == "before" and faults:
            assert tell(faults.pop())
        result = call(*arguments)
        if faults:
            assert tell(faults.pop())
        return result

    def offer():
        return Manifest.from_bytes(bytes.fromhex(tell(f"offer {next(KEYS)}")))

    async with Connector(KVPool(LAYOUT, 4), transport=transport) as reader:
        await reader.load(offer(), [2, 3])
        manifest = offer()
        if way == "by key":
            manifest = Manifest(address=manifest.address, key=manifest.key)
        if way == "in slices":
            for link in (TcpLink, shm._ShmLink):
                monkeypatch.setattr(link, "slice_bytes", LAYOUT.block_bytes)
        monkeypatch.setattr(owner, name, at_the_point)
        confirmed = point == "once confirmed"
        with contextlib.nullcontext() if confirmed else pytest.raises((LeaseLost, Unavailable)):
            await reader.load(manifest, [0, 1], offer_timeout=0)
        assert not faults
        assert not confirmed or same(filled(), [7, 3], reader.pool, [0, 1])


@pytest.mark.system
@pytest.mark.parametrize("point", POINTS["tcp"])
@pytest.mark.parametrize("transport", POINTS)
async def test_so_does_one_whose_owners_pid_goes_to_a_new_program(tell, monkeypatch, transport, point):
    await test_a_load_fails_or_has_the_right_bytes(tell, monkeypatch, transport, "exec", point, "short")
