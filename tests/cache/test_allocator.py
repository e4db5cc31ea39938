import itertools
import random

import numpy as np
import pytest

from pdmesh import KVLayout, KVPool
from pdmesh.cache.allocator import MAX_BATCH, BlockAllocator
from pdmesh.data.plan import Pages, paired_runs
from pdmesh.data.pool import memory_of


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
    assert allocator.allocate(3) == [*old[1:], 7]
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


def test_a_full_cache_gives_up_its_oldest_blocks_only_a_few_at_a_time():
    batches = []
    allocator = BlockAllocator(64_000, batches.append)
    for start in range(0, 64_000, 1000):
        allocator.release(chain(allocator, range(start + 999, start - 1, -1)))  # so the lowest is the oldest
    filling = len(batches)
    for _ in range(5000):
        allocator.allocate(1)
        assert allocator.free <= 1000 + MAX_BATCH
    evicted = list(itertools.chain(*batches))
    assert evicted == list(range(len(evicted)))
    assert max(map(len, batches[filling:])) == 1 + MAX_BATCH
    assert len(allocator.allocate(allocator.available)) == 59_000


def prompts_after_churn(total, seed, *, cache):
    """The new blocks of the last 100 of 1,500 prompts, each beside 15 sequences that decode in turn."""
    allocator, draw, names = BlockAllocator(total), random.Random(seed), itertools.count()
    running, history, prompts = [], [[]], []

    def extend(hashes, blocks, count):
        new = allocator.allocate(count)
        for block in new if cache else ():
            hashes.append(next(names))
            allocator.commit(block, hashes[-1])
        blocks += new
        return new

    for _ in range(1500):
        while len(running) == 16:
            for hashes, blocks, _ in running:
                extend(hashes, blocks, 1)
            for ended in [each for each in running if len(each[1]) >= each[2]]:
                allocator.release(ended[1])
                running.remove(ended)
        earlier = draw.choice(history[-100:])[: draw.randint(0, 64)] if draw.random() < 0.4 else []
        blocks = allocator.match(earlier)
        allocator.share(blocks)
        history.append(earlier[: len(blocks)])
        prompts.append(extend(history[-1], blocks, draw.randint(8, 120)))
        running.append((history[-1], blocks, len(blocks) + draw.randint(1, 20)))
    return prompts[-100:]


@pytest.mark.parametrize(("cache", "most_runs"), [(True, 8), (False, 1.5)])
def test_after_long_churn_a_prompt_of_64_blocks_gets_few_runs(cache, most_runs):
    prompts = prompts_after_churn(8192, 0, cache=cache)
    runs = [1 + np.count_nonzero(np.diff(blocks) != 1) for blocks in prompts]
    assert np.mean(runs) <= most_runs


def test_runs_of_blocks_move_as_single_pieces_between_two_pools():
    layout = KVLayout(layers=2, kv_heads=2, head_dim=8)
    sides = []
    for taken in (5, 11):
        allocator = BlockAllocator(64)
        hole, _ = allocator.allocate(taken), allocator.allocate(64 - 20)
        allocator.release(hole)
        geometry = memory_of(KVPool(layout, 65)).geometry
        sides.append(Pages(geometry, range(2), np.array(allocator.allocate(20)), range(2)))
    for runs in paired_runs(*sides):
        assert (runs[:, 1] // layout.page_bytes).tolist() == [5, 6, 9] * 2
