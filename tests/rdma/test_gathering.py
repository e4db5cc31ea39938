import pytest

from pdmesh.data.rdma.requests import LENGTH, RequestPlanner
from tests.connector.test_gathering import Gathers
from tests.rdma.fabric import OWNER, READER

pytestmark = pytest.mark.rdma


class TestGathering(Gathers):
    transport, owner, reader = "rdma", OWNER, READER

    @pytest.fixture
    def reads(self, monkeypatch):
        """The length of every READ that is planned."""
        lengths, plan = [], RequestPlanner.plan

        def counted(planner, read):
            batches = plan(planner, read)
            for segment in (segment for batch in batches for segment in batch.segments):
                lengths.extend(segment.requests[LENGTH].tolist())
            return batches

        monkeypatch.setattr(RequestPlanner, "plan", counted)
        return lengths
