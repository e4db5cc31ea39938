import pytest

from pdmesh.data.rdma import RdmaTransport
from pdmesh.data.rdma.queues import Requester
from tests.connector import conformance as connector
from tests.data import conformance as data
from tests.pools import LAYOUT
from tests.rdma.fabric import OWNER, READER

pytestmark = pytest.mark.rdma


class TestTransport(data.Conformance):
    transport, owner_config, reader_config = RdmaTransport, OWNER, READER


class TestTransportWithoutExtendedQueuePairs(TestTransport):
    @pytest.fixture(autouse=True)
    def plain_queue_pairs(self, monkeypatch):
        monkeypatch.setattr(Requester, "_create_extended", lambda self: None)


class TestConnector(connector.Conformance):
    transport, owner, reader = "rdma", OWNER, READER


class TestStagedConnector(connector.StagedConformance):
    transport, owner, reader = "rdma", OWNER, READER

    @pytest.mark.parametrize(("theirs", "ours"), [(1, 2), (2, 1)])
    async def test_unequal_tensor_parallelism_is_byte_exact(self, theirs, ours):
        """Some heads of a staged page, at either end. The other sizes add nothing that concerns RDMA."""
        await super().test_unequal_tensor_parallelism_is_byte_exact(LAYOUT, theirs, ours)
