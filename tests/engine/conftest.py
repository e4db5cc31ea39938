import pytest

from tests.models import tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"))
