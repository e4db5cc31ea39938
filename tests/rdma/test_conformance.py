import pytest

from pdmesh.data.rdma import RdmaTransport
from pdmesh.data.rdma.queues import Requester
from tests.connector import conformance as connector
from tests.data import conformance as data
from tests.rdma.fabric import OWNER, READER

pytestmark = pytest.mark.rdma


class TestTransport(data.Conformance):
    transport, owner_config, reader_config = RdmaTransport, OWNER, READER


class TestTransportWithoutExtendedQueuePairs(TestTransport):
    @pytest.fixture(autouse=True)
    def plain_queue_pairs(self, monkeypatch):
        monkeypatch.setattr(Requester, "_extended", lambda self: None)


class TestConnector(connector.Conformance):
    transport, owner, reader = "rdma", OWNER, READER


class TestStagedConnector(connector.StagedConformance):
    transport, owner, reader = "rdma", OWNER, READER
