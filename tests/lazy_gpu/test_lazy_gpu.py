"""The lazy GPU is as hostile as it says."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pdmesh.data.device import pinned_zeros, record_event
from tests.lazy_gpu import LazyGpu
from tests.lazy_gpu.streams import on_the_host

pytestmark = pytest.mark.lazy_gpu_only


def peek(tensor):
    """What a NIC would read."""
    with on_the_host():
        return tensor.tolist()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_output_is_poisoned_until_a_wait_reaches_its_kernel(gpu, mode):
    with mode():
        first = torch.arange(4, dtype=torch.uint8, device=gpu.device).view(2, 2).t().reshape(4) + 1
        event = record_event(gpu.device)
        second = first * 2
    assert (first.device, event.query(), peek(first)) == (gpu.device, False, [0x55] * 4)
    event.synchronize()
    assert (event.query(), peek(first), peek(second)) == (True, [1, 3, 2, 4], [0x55] * 4)
    assert second.tolist() == [2, 6, 4, 8]


def test_streams_do_not_wait_for_each_other(gpu):
    written = gpu.probe()
    with torch.cuda.stream(torch.cuda.Stream(gpu.device)):
        assert torch.ones(2, device=gpu.device).sum().item() == 2
    assert not written.is_set()


def test_only_a_non_blocking_copy_with_pinned_memory_happens_later(gpu):
    pinned, pageable = pinned_zeros((2,), torch.int64, gpu.device), torch.zeros(2, dtype=torch.int64)
    late, early = (host.to(gpu.device, non_blocking=True) for host in (pinned, pageable))
    pinned += 7
    pageable += 7
    assert (late.tolist(), early.tolist()) == ([7, 7], [0, 0])
    pinned.copy_(late + 1, non_blocking=True)
    assert pinned.tolist() == [7, 7]
    pageable.copy_(late + 2, non_blocking=True)
    assert (pinned.tolist(), pageable.tolist()) == ([8, 8], [9, 9])


@pytest.mark.parametrize("call", ["query", "synchronize", "zero_"])
def test_a_call_from_a_thread_that_chose_no_device_fails_even_if_that_is_swallowed(call):
    with pytest.raises(AssertionError, match="context on GPU 0"), LazyGpu() as gpu:  # noqa: PT012
        owner = torch.ones(2, device=gpu.device) if call == "zero_" else record_event(gpu.device)
        with ThreadPoolExecutor() as threads:
            failure = threads.submit(getattr(owner, call)).exception()
    assert isinstance(failure, RuntimeError)
