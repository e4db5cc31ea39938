"""Both conformance suites over ipc, with every pool on a GPU and every owner in a second process."""

import functools
from typing import ClassVar

import pytest

from pdmesh import Connector, KVPool
from pdmesh.data.ipc import IpcTransport
from tests.connector import conformance as connector_suite
from tests.connector import engines
from tests.data import conformance as transport_suite
from tests.ipc.far import FarConnector, far_ends
from tests.pools import filled

pytestmark = pytest.mark.system


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch, device, far):
    class GpuPool(KVPool):
        __init__ = functools.partialmethod(KVPool.__init__, device=device)

    def connector(pool, *, is_far=False, **options):
        return FarConnector(far, pool, **options) if is_far else Connector(pool, **options)

    for module in (transport_suite, connector_suite, engines):
        monkeypatch.setattr(module, "KVPool", GpuPool)
    for module in (transport_suite, connector_suite):
        monkeypatch.setattr(module, "filled", functools.partial(filled, device=device))
    for module in (connector_suite, engines):
        monkeypatch.setattr(module, "Connector", connector)


class TestTransport(transport_suite.Conformance):
    transport = IpcTransport

    @pytest.fixture(autouse=True)
    def owner_is_far(self, far):
        self.ends = functools.partial(far_ends, far)


class TestConnector(connector_suite.Conformance):
    transport = "ipc"
    owner: ClassVar[dict] = {"is_far": True}
