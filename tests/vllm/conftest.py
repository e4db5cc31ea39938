"""Nothing here imports vLLM until a test runs, so that `make test` can collect the folder."""

import contextlib
import os

import pytest

from tests.vllm.servers import ENVIRONMENT


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.models import tiny_model

    return tiny_model(tmp_path_factory.mktemp("model"), hidden_size=128)  # vLLM's least head size is 32


@pytest.fixture(scope="module")
def rig():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("VLLM_", "PDMESH_"))]:
            patch.delenv(name)
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        from tests.vllm import rig

        yield rig


@pytest.fixture
def engine(rig, model):
    """Makes engines. None of them may hold anything once the test is over."""
    made = []
    with contextlib.ExitStack() as stack:

        def make(**options):
            made.append(stack.enter_context(rig.Engine(model, **options)))
            return made[-1]

        yield make
        rig.settle(*made)
