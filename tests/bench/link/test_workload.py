"""The check of a transfer's bytes."""

import pytest

import pdmesh
from pdmesh.bench.link import workload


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
