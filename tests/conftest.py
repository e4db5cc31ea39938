import pytest


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.models import tiny_model  # not every suite's environment should import transformers

    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def gpu(request):
    """The adversarial GPU of tests/lazy_gpu, or under `make test-gpu` a real one."""
    from tests.gpu.real import gpu_under_test

    with gpu_under_test(busy=getattr(request, "param", None) == "busy") as gpu:
        yield gpu
