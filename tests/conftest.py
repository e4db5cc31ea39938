import pytest


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.models import tiny_model  # not every suite's environment should import transformers

    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def gpu():
    """The adversarial GPU of tests/lazy_gpu."""
    from tests.lazy_gpu import LazyGpu

    with LazyGpu() as gpu:
        yield gpu
