import pytest

from pdmesh.cache.allocator import BlockAllocator


def counts(allocator):
    return allocator.free, allocator.cached, allocator.held


def test_a_shared_block_is_free_only_when_its_last_holder_lets_go():
    allocator = BlockAllocator(4)
    blocks = allocator.allocate(3)
    allocator.share(blocks[:2])
    allocator.release(blocks)
    assert counts(allocator) == (2, 0, 2)
    others = allocator.allocate(2)
    assert not set(others) & set(blocks[:2])
    allocator.release(blocks[:2] + others)
    assert counts(allocator) == (4, 0, 0)


def test_freed_blocks_come_back_first_and_in_order():
    allocator = BlockAllocator(9)
    blocks, _ = allocator.allocate(4), allocator.allocate(1)
    allocator.release(blocks)
    assert allocator.allocate(4) == blocks == [0, 1, 2, 3]


def test_misuse_is_refused_and_changes_nothing():
    allocator = BlockAllocator(2)
    blocks = allocator.allocate(1)
    allocator.release(blocks)
    for misuse in (allocator.release, allocator.share):
        with pytest.raises(ValueError, match="block 0 is not held"):
            misuse(blocks)
    with pytest.raises(ValueError, match="2 are available"):
        allocator.allocate(3)
    assert counts(allocator) == (2, 0, 0)
