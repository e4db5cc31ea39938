"""The metrics that the adapters have in common."""

import functools
from concurrent.futures import Future

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from pdmesh import KVPool, Loaded
from pdmesh.integrations.metrics import Observations, TransferMetrics
from pdmesh.integrations.rank import RankConnector
from tests.pools import LAYOUT


@pytest.mark.parametrize(
    ("transport", "staged", "path"), [("rdma", True, "staged"), ("rdma", False, ""), ("tcp", True, "")]
)
def test_staged_rdma_has_a_label_of_its_own(transport, staged, path):
    registry = CollectorRegistry()
    kinds = {
        kind.__name__.lower(): functools.partial(kind, registry=registry)
        for kind in (Counter, Gauge, Histogram)
    }
    metrics, observations, load = TransferMetrics("vllm", [], **kinds), Observations(), Future()
    load.set_result(Loaded(transport, 100, 0.5, staged=staged))
    rank = RankConnector(KVPool(LAYOUT, 1), observations)
    assert rank.succeeded(load)
    rank.close()
    metrics.observe(observations.take(), [])
    labels = {"transport": transport, "path": path}
    assert registry.get_sample_value("vllm:pdmesh_loaded_bytes_total", labels) == 100
    assert registry.get_sample_value("vllm:pdmesh_load_seconds_count", labels) == 1
