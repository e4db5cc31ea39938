import pytest

from pdmesh import KVLayout
from pdmesh.data.staging.send import staging_blocks


@pytest.mark.parametrize(
    ("block_bytes", "pool_blocks", "staged"),
    [
        ([10], [1000], [120]),
        ([10, 100, 1], [1000, 1000, 1000], [40, 4, 400]),
        ([10, 10, 10], [1000, 5, 1000], [55, 10, 55]),
        ([5000, 10], [1000, 1000], [1, 60]),
    ],
    ids=["alone", "unlike pages", "a small pool", "a block beyond the budget"],
)
def test_groups_get_equal_bytes_of_staging_and_no_more_than_they_can_use(block_bytes, pool_blocks, staged):
    layouts = [KVLayout(layers=1, kv_heads=1, head_dim=1, dtype="uint8", page_bytes=n) for n in block_bytes]
    assert staging_blocks(layouts, pool_blocks, 1200) == staged
