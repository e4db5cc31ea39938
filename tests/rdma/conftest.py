import pytest

from tests.rdma.ahead import answering
from tests.rdma.fabric import Wire, verbs_objects


@pytest.fixture(scope="package")
def idle_devices():
    """These tests reshape network interfaces, so they refuse to run on any but the guest's."""
    devices = verbs_objects()
    assert [device["ifname"] for device in devices] == ["rxe0", "rxe1"], "run these with `make test-rdma`"
    return devices


@pytest.fixture(scope="package", autouse=True)
def model(request, idle_devices, tmp_path_factory):
    """It starts before the first test, if any that was selected will ask for it."""
    if any("a_real_model" in item.name for item in request.session.items):
        with answering(tmp_path_factory.mktemp("model")) as answers:
            yield answers
    else:
        yield None


@pytest.fixture(autouse=True)
def no_verbs_object_is_left(idle_devices):
    yield
    assert verbs_objects() == idle_devices


@pytest.fixture
def wire():
    wire = Wire()
    yield wire
    wire.mend()
