import dataclasses

import pytest
import torch

from pdmesh import ConfigError, Connector, KVPool
from pdmesh.data.pool import memory_of
from tests.pools import LAYOUT, UNEVEN, contents, filled

PAGE = LAYOUT.page_bytes
MEMORY = torch.zeros(6, 4 * PAGE, dtype=torch.uint8)
AT = [layer.data_ptr() for layer in MEMORY]


async def load(source, destination):
    async with Connector(source) as owner, Connector(destination, verify=True) as reader:
        await reader.load((await owner.offer([5, 1])).manifest, [0, 2])


async def test_a_load_lands_at_the_addresses_and_leaves_the_padding():
    source, memory = filled(), torch.zeros(3, 4, PAGE + 64, dtype=torch.uint8)
    pool = KVPool.from_addresses(LAYOUT, [layer.data_ptr() for layer in memory], 4, block_stride=PAGE + 64)
    await load(source, pool)
    assert (pool.blocks, pool.layer(1).shape, pool.layer(1).dtype) == (4, (4, 4, 2, 8, 32), torch.float16)
    assert torch.equal(memory[:, [0, 2], :PAGE], contents(source, [5, 1]).flatten(2))
    assert memory.count_nonzero() == 2 * LAYOUT.block_bytes


@pytest.mark.parametrize("layout", [LAYOUT, UNEVEN], ids=["even", "uneven"])
@pytest.mark.parametrize("dims", [None, "block token head dim"])
def test_pairs_of_addresses_are_the_pool_that_their_tensors_would_be(layout, dims):
    page = (layout.block_size, 4) if dims else (4, layout.block_size)
    tensors = [
        [torch.zeros(5, *page, dim, dtype=torch.float16) for dim in (layout.head_dim, layout.v_head_dim)]
        for _ in range(layout.layers)
    ]
    pool = KVPool.from_addresses(layout, [(k.data_ptr(), v.data_ptr()) for k, v in tensors], 5, dims=dims)
    wrapped = memory_of(KVPool.wrap(layout, tensors, dims))
    assert (memory_of(pool).geometry, memory_of(pool).regions) == (wrapped.geometry, wrapped.regions)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"addresses": AT[:2]}, "3 layers, but 2"),
        ({"addresses": AT[0]}, "as a list, not as int"),
        ({"addresses": [*AT[:2], 0]}, "layer 2's address must be a positive integer"),
        ({"addresses": [*AT[:2], hex(AT[2])]}, "layer 2's address must be"),
        ({"addresses": [*AT[:2], 2**64]}, "layer 2's address must be"),
        ({"addresses": [*AT[:2], AT[2] + 1]}, "not a multiple of the size of float16"),
        ({"addresses": [*AT[:2], 4096]}, "at 0x1000 are not this process's memory"),
        ({"addresses": [*AT[:2], AT[0] + PAGE]}, "share memory"),
        ({"addresses": [*AT[:2], AT[2:4]]}, "every layer one address"),
        ({"blocks": 2**48}, "not this process's memory"),
        ({"blocks": 2**60}, "not this process's memory"),
        ({"blocks": 0}, "at least one block"),
        ({"block_stride": PAGE - 2}, "less than the 4096 bytes"),
        ({"block_stride": 4096.0}, "block_stride must be"),
        ({"block_stride": (PAGE, PAGE)}, "only if the addresses are"),
        ({"dims": "kv block token head dim"}, 'must be "block" and then'),
        ({"dims": "block head dim"}, '"dim" has size 512'),
        ({"device": "gpu"}, "not a device"),
        ({"device": "meta"}, "not on meta"),
        ({"device": "cuda"}, "on cuda"),
        (
            {
                "layout": dataclasses.replace(LAYOUT, page_bytes=24, page_format="state"),
                "addresses": [AT[:2], AT[2:4], AT[4:]],
            },
            "no halves",
        ),
    ],
)
def test_bad_input_is_refused_with_the_cause(change, complaint):
    with pytest.raises(ConfigError, match=complaint):
        KVPool.from_addresses(**{"layout": LAYOUT, "addresses": AT[:3], "blocks": 4} | change)


async def test_addresses_on_a_gpu_are_used_in_place(gpu):
    source, own = filled(), KVPool(LAYOUT, 4, gpu.device)
    addresses = [own.layer(layer).data_ptr() for layer in range(3)]
    await load(source, KVPool.from_addresses(LAYOUT, addresses, 4, device=gpu.device))
    assert torch.equal(contents(own, [0, 2]), contents(source, [5, 1]))
