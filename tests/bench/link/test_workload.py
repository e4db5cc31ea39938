"""The check of a transfer's bytes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pdmesh
from pdmesh.bench.link import limits, workload


def test_the_check_of_a_transfer_sees_one_wrong_bit_and_a_wrong_block():
    pool = pdmesh.KVPool(workload.layout_of(4096, layers=2), 8)
    workload.fill(pool)
    (request,) = workload.draw(8, 8, seed=0)
    in_place = request._replace(into=request.blocks)
    workload.check(pool, in_place)
    with pytest.raises(pdmesh.TransferError):
        workload.check(pool, request)
    pool.layer(1).flatten()[-1] += 1
    with pytest.raises(pdmesh.TransferError, match="layer 1"):
        workload.check(pool, in_place)


def test_on_a_gpu_each_step_works_from_any_thread_and_leaves_nothing_queued(gpu):
    pool = pdmesh.KVPool(workload.layout_of(4096, layers=2), 8, gpu.device)
    (request,) = workload.draw(8, 4, seed=0)
    in_place = request._replace(into=request.blocks)

    def step(function, *arguments):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(function, *arguments).result()
        assert torch.cuda.current_stream().query()

    step(workload.fill, pool)
    step(workload.check, pool, in_place)
    step(workload.clear, pool, request.blocks[:1])
    with pytest.raises(pdmesh.TransferError, match="layer 0"):
        step(workload.check, pool, in_place)
    step(limits.device_copy, pool.layer(0), pool.layer(1))
