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


def chain(allocator, names):
    blocks = allocator.allocate(len(names))
    for block, name in zip(blocks, names, strict=True):
        allocator.commit(block, name)
    return blocks


def test_eviction_takes_free_blocks_then_the_oldest_tails_and_skips_what_is_held():
    evicted = []
    allocator = BlockAllocator(8, evicted.extend)
    held, old, young = (chain(allocator, names) for names in ("ab", "cde", "fg"))
    for blocks in (held, old, young):
        allocator.release(blocks)
    allocator.share(allocator.match("abz"))
    assert (counts(allocator), allocator.unheld(held + young)) == ((1, 5, 2), 2)
    assert allocator.allocate(3) == [7, *old[1:]]
    assert (evicted, allocator.match("cde")) == (["e", "d"], old[:1])
    allocator.allocate(3)
    assert (evicted, allocator.hashes()) == (list("edcgf"), ["a", "b"])


def test_a_match_stops_at_the_first_miss_and_its_use_renews_the_blocks():
    allocator = BlockAllocator(3)
    first, second = chain(allocator, "ab"), chain(allocator, "c")
    allocator.release(first)
    allocator.release(second)
    assert allocator.match("azb") == first[:1]
    allocator.share(first)
    allocator.release(first)
    assert allocator.allocate(1) == second


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_block_computed_twice_is_kept_once_and_outlives_its_children(order):
    evicted = []
    allocator = BlockAllocator(4, evicted.extend)
    chains = chain(allocator, "ab"), chain(allocator, "ac")
    for index in order:
        allocator.release(chains[index])
    assert counts(allocator) == (1, 3, 0)
    allocator.allocate(4)
    assert evicted == ["bc"[order[0]], "bc"[order[1]], "a"]
