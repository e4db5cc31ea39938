import pytest

from pdmesh.data.rdma.link import RdmaLink
from tests.connector.test_gathering import Gathers, count_reads
from tests.rdma.fabric import OWNER, READER

pytestmark = pytest.mark.rdma


class TestGathering(Gathers):
    transport, owner, reader = "rdma", OWNER, READER

    @pytest.fixture
    def reads(self, monkeypatch):
        return count_reads(monkeypatch, RdmaLink)
