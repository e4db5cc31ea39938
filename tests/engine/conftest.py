import pytest
import torch


@pytest.fixture(params=["sim", "llama"])
def model(request):
    return None if request.param == "sim" else request.getfixturevalue("llama")


@pytest.fixture(autouse=True)
def one_thread():
    """OpenMP's threads spin while they wait for each other, which is slow on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
