"""The tiers below a pool on the lazy GPU, where only what is waited for ever runs."""

import contextlib

import pytest
import torch

from pdmesh.cache.tiers.stack import Tiers
from pdmesh.config.schema import CacheConfig
from tests.cache.tiers.rig import Gate, chain, wait_for, writing
from tests.pools import contents, filled

HASHES = chain("a", 4)


@pytest.mark.parametrize("medium", ["host", "disk"])
def test_blocks_come_back_layer_by_layer_and_wait_for_no_step(gpu, tmp_path, medium):
    pool = filled(device=gpu.device)
    expected, model = contents(pool, range(4)), torch.cuda.Stream(gpu.device)
    settings = {"host_blocks": 8} if medium == "host" else {"disk_path": str(tmp_path)}
    config = CacheConfig(prefetch_seconds=60, **settings)
    with torch.cuda.stream(model):
        tiers = Tiers.open(config, pool, lambda *event: None)
    with contextlib.closing(tiers):
        step = gpu.probe()  # only now: CUDA may wait for the whole device when it pins or unpins memory
        seen_by_tier = []
        write = tiers._tiers[0].write
        tiers._tiers[0].write = lambda moves: (
            seen_by_tier.extend(bytes(tiers.arena.view(move.slot)) for move in moves),
            write(moves),
        )
        tiers.save(HASHES, range(4)).result(60)
        wait_for(lambda: not writing(tiers))
        assert seen_by_tier == [expected[:, block].numpy().tobytes() for block in range(4)]
        with contextlib.closing(tiers.prefetch(HASHES)) as prefetch:
            prefetch.done.result(60)
            assert prefetch.take() == 4
            later_layers = Gate(tiers._loads, "load", after=1)
            load = prefetch.load(0, range(8, 12))
        with torch.cuda.stream(model):
            load.wait(0)
            first_layer = contents(pool, range(8, 12))[0]
            later_layers.opened.set()
            load.done.result(60)
            assert torch.equal(first_layer, expected[0])
            assert torch.equal(contents(pool, range(8, 12)), expected)
        assert not step.is_set()
