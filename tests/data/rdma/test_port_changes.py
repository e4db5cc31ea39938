"""What a transport does as its ports come and go, with stand-ins for the NICs. tests/rdma has real ones."""

import contextlib
import os
from types import SimpleNamespace

import pytest

from pdmesh import KVPool, Unavailable
from pdmesh.config.schema import TransferConfig
from pdmesh.data.pool import memory_of
from pdmesh.data.rdma import RdmaTransport, nic_set, ports
from pdmesh.data.rdma.ports.selection import rank
from pdmesh.data.transport import TransportContext
from tests.data.rdma.test_link import Queues, started, turns
from tests.data.rdma.test_ports import port
from tests.pools import LAYOUT

BEST, OTHER, THIRD = port("a"), port("b", "10.1.0.1"), port("c", "10.2.0.1")


class Host:
    """The active ports, and the devices that have been opened. Only the best can register memory."""

    def __init__(self):
        self.active, self.opened, self.fault = [BEST, OTHER], [], None

    def select(self, config, *_):
        if self.fault:
            raise self.fault
        return rank(self.active, config)

    def nic(self, device, config):
        def register(region, *, shared):
            if device != BEST.device:
                raise Unavailable(f"{device} cannot reach the memory")
            return SimpleNamespace(local=None, remote=None)

        self.opened.append(device)
        fd = os.eventfd(0)
        return SimpleNamespace(register=register, event_fd=fd, closed=False, close=lambda: os.close(fd))


@pytest.fixture
def host(monkeypatch):
    host = Host()
    monkeypatch.setattr(ports, "select", host.select)
    monkeypatch.setattr(nic_set, "Nic", host.nic)
    return host


@contextlib.asynccontextmanager
async def opened():
    memory = memory_of(KVPool(LAYOUT, 4))
    context = TransportContext([memory.geometry], memory.regions, None, TransferConfig(), None)
    transport = await RdmaTransport.open(context)
    try:
        yield transport
    finally:
        await transport.close()


async def look_again(transport):
    transport._nics._changed.set()
    await turns()
    return transport._nics.own


async def test_a_nic_that_was_refused_registers_the_pool_again_only_once_the_ports_have_changed(host):
    async with opened() as transport:
        host.active = [OTHER]
        for _ in range(3):
            assert not await look_again(transport)
        assert host.opened == ["a", "b"]
        host.active = [OTHER, THIRD]
        await look_again(transport)
        assert host.opened == ["a", "b", "b"]


async def test_ports_are_still_followed_after_sysfs_has_failed(host):
    async with opened() as transport:
        host.fault = OSError("No such device")
        assert not await look_again(transport)
        with pytest.raises(Unavailable, match="No such device"):
            transport._nics.require_ports()
        host.fault = None
        assert await look_again(transport) == [BEST]


async def test_a_link_from_another_rail_lasts_until_its_own_port_goes(host):
    queues = Queues()
    queues.port = OTHER
    async with opened() as transport, started([queues]) as (link, _):
        transport._links.add(link)
        host.active = [BEST, OTHER, THIRD]
        await look_again(transport)
        assert (link.broken, link._renewal) == (False, None)
        host.active = [BEST]
        await look_again(transport)
        assert "b:1 is down" in link.breakage.reason
