import sys

import msgspec
import pytest

from pdmesh import Connector, KVPool, Unavailable
from pdmesh.address import Address
from pdmesh.connector.protocol import LINK
from pdmesh.connector.transports import Transports
from pdmesh.control.endpoint import Endpoint
from pdmesh.data import memory
from pdmesh.data.shm import ShmTransport, probe
from pdmesh.data.staging import receive, send
from tests.connector.conformance import Conformance, StagedConformance
from tests.pools import LAYOUT, filled, same

linux = pytest.mark.skipif(sys.platform != "linux", reason="process_vm_readv is Linux's")


class TestTcp(Conformance):
    transport = "tcp"


class TestStagedTcp(StagedConformance):
    transport = "tcp"


@linux
class TestShm(Conformance):
    transport = "shm"


@linux
class TestStagedShm(StagedConformance):
    transport = "shm"


@linux
async def test_a_lone_pools_handshakes_add_only_the_slots_to_the_first_releases_fields():
    async with Connector(filled()) as owner, Endpoint(layout=LAYOUT) as reader:
        peer = await reader.connect(Address.parse(owner.address))

        async def answer(transport, ask):
            reply = await peer.call(LINK, {"transport": transport, "ask": ask})
            return msgspec.msgpack.decode(reply.answer)

        over_tcp, over_shm = await answer("tcp", {}), await answer("shm", {"boot_id": probe()})
    assert over_tcp.keys() == {"port", "link", "key", "order", "slots"}
    assert over_shm.keys() == {"pid", "proof", "proof_address", "geometry", "slots_address", "mailbox"}
    assert over_shm["geometry"].keys() == {"bases", "shape", "block_stride", "head_stride", "row_stride"}


@pytest.fixture
def staging_allocations(monkeypatch):
    """Connectors that force staging behave as on a GPU, with shm for a NIC that reaches it."""
    allocations, open_transport = [], Transports._open

    async def open_unforced(self, transport, *arguments):
        if transport.name == "rdma":
            raise Unavailable("shm stands in for it")
        self._config = msgspec.structs.replace(self._config, force_staging=False)
        return await open_transport(self, transport, *arguments)

    def allocate(nbytes, device):
        allocations.append(nbytes)
        return memory.allocate_host(nbytes, device)

    monkeypatch.setattr(Transports, "_open", open_unforced)
    monkeypatch.setattr(ShmTransport, "reaches_gpu", True)
    for module in (send, receive):
        monkeypatch.setattr(module, "allocate_host", allocate)
    return allocations


@linux
async def test_staging_that_a_better_transport_may_spare_is_allocated_at_its_first_use(staging_allocations):
    pools = filled(), KVPool(LAYOUT, 8), filled(seed=1)
    async with (
        Connector(pools[0], force_staging=True, staging_mib=1) as owner,
        Connector(pools[1], force_staging=True, staging_mib=1) as reader,
        Connector(pools[2], transport="tcp") as remote,
    ):
        direct, staged = await owner.offer([3]), await owner.offer([5, 1])
        assert (await reader.load(direct.manifest, [0])).transport == "shm"
        assert not staging_allocations
        await remote.load(staged.manifest, [0, 1])
        assert len(staging_allocations) == 2
        await reader.load((await remote.offer([0, 1])).manifest, [1, 2])
        assert len(staging_allocations) == 4
    assert same(pools[0], [3, 5, 1], pools[1], [0, 1, 2])


@linux
async def test_staging_that_cannot_be_allocated_late_fails_only_its_link(staging_allocations, monkeypatch):
    async with (
        Connector(filled(), force_staging=True, staging_mib=1) as owner,
        Connector(KVPool(LAYOUT, 8), transport="tcp") as remote,
        Connector(KVPool(LAYOUT, 8)) as near,
    ):
        monkeypatch.setattr(send, "allocate_host", lambda _, device: memory.allocate_host(2**62, device))
        with pytest.raises(Unavailable, match="no staging memory: cannot allocate"):
            await remote.load((await owner.offer([1])).manifest, [0])
        await near.load((await owner.offer([1])).manifest, [0])


async def test_tcp_works_on_a_python_that_was_built_on_old_headers(monkeypatch):
    monkeypatch.delattr("socket.TCP_NOTSENT_LOWAT", raising=False)
    async with Connector(filled(), transport="tcp") as owner, Connector(filled(), transport="tcp") as reader:
        await reader.load((await owner.offer([7])).manifest, [0])
    assert same(owner.pool, [7], reader.pool, [0])
