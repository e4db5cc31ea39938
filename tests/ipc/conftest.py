from types import SimpleNamespace

import pytest

from tests.ipc.driver import some_gpu
from tests.ipc.far import FarProcess


@pytest.fixture
def gpu():
    with some_gpu() as device:
        yield SimpleNamespace(device=device)


@pytest.fixture
def device(gpu):
    return gpu.device


@pytest.fixture(scope="package")
def far():
    with FarProcess() as far:
        yield far
