"""What every tier does, alone under a pool."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdmesh import InvalidRequest
from pdmesh.cache.tiers import device, tier
from tests.cache.tiers.rig import Gate, chain, gib, slot_references, wait_for, writing
from tests.pools import LAYOUT, rearranged, untouched

STORE = pytest.param("store", marks=pytest.mark.system)
A, B, C = (chain(name, 6) for name in "abc")


@pytest.fixture(params=["host", "disk", STORE])
def name(request):
    return request.param


@pytest.fixture
def make(name, request, rigs, tmp_path, monkeypatch):
    monkeypatch.setattr(tier, "BATCH_BYTES", 4 * LAYOUT.block_bytes)
    monkeypatch.setattr(device, "BUFFER_BYTES", 4 * LAYOUT.block_bytes)

    def make(room=100, **settings):
        if name == "store":
            return rigs(store_url=request.getfixturevalue("server").url, **settings)
        own = {"host_blocks": room} if name == "host" else {"disk_path": str(tmp_path), "disk_gib": gib(room)}
        return rigs(**own, **settings)

    return make


bounded = pytest.mark.parametrize("name", ["host", "disk"])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"layers": 9, "dtype": "float32"},
        {"layers": 1, "page_bytes": 52, "page_format": "packed", "dtype": "uint8"},
    ],
)
def test_what_is_saved_comes_back(make, name, changes):
    rig = make(layout=dataclasses.replace(LAYOUT, **changes))
    assert rig.fetch(A) == 0
    rig.save(A)
    assert rig.fetch(A) == 6
    assert rig.fetch([]) == 0
    assert rig.stats(name) == (6, 6, 1, 0, 0)


def test_a_pool_with_other_strides_gives_the_same_blocks(make):
    rig = make()
    blocks = rig.compute(A)
    strided = rearranged(rig.pool, ("kv", "block", "token", "head", "dim"))
    rig.tiers._saves.copier.close()
    rig.tiers._saves = device.CopyChannel(strided, rig.tiers.arena)
    rig.tiers.save(A, blocks).result()
    wait_for(lambda: not writing(rig.tiers))
    assert rig.fetch(A) == 6


def test_a_prefetch_stops_at_the_first_miss(make):
    rig = make()
    rig.save(A[:2])
    rig.save(A[3:])
    assert rig.fetch(A) == 2
    rig.save(A)
    assert rig.fetch(A + B) == 6


def test_a_block_is_written_once(make, name):
    rig = make()
    rig.save(A[:3])
    rig.tiers.save(A[:3], [0, 1, 2]).result()  # zeros, which would show if they were written
    rig.save(A[3:])
    assert (rig.fetch(A), rig.stats(name).blocks) == (6, 6)


def test_a_load_writes_only_its_blocks_and_outlives_its_prefetch(make):
    rig = make(room=6)
    rig.save(A)
    prefetch = rig.tiers.prefetch(A)
    prefetch.done.result(60)
    with pytest.raises(InvalidRequest, match="6 are held"):
        prefetch.load(4, [9, 2, 5])
    gate = Gate(rig.tiers._loads, "load")
    load = prefetch.load(2, [9, 2, 5])
    prefetch.close()
    prefetch.close()
    rig.save(B)
    rig.save(C)
    gate.opened.set()
    load.done.result(60)
    assert rig.holds(A[2:5], [9, 2, 5])
    assert untouched(rig.pool, apart_from=[9, 2, 5])


def test_a_block_is_matched_only_once_its_copy_has_ended(make):
    rig = make()
    gate = Gate(rig.tiers._saves, "save")
    saved = rig.tiers.save(A, rig.compute(A))
    assert gate.reached.wait(60)
    assert rig.fetch(A) == 0
    assert not saved.cancel()
    assert not saved.done()
    gate.opened.set()
    wait_for(lambda: rig.fetch(A) == 6)


def test_threads_that_save_and_fetch_at_once_get_the_right_bytes(make):
    rig = make(room=9)
    hashes = A + B + C
    blocks = rig.compute(hashes)

    def churn(number):
        own, into, hits = slice(6 * number, 6 * number + 6), range(6 * number, 6 * number + 6), 0
        while hits < 60:
            rig.tiers.save(hashes[own], blocks[own]).result(60)
            prefetch = rig.tiers.prefetch(hashes[own])
            prefetch.done.result(60)
            count = prefetch.take()
            load = prefetch.load(0, into[:count])
            prefetch.close()
            load.done.result(60)
            assert not count or rig.holds(hashes[own][:count], into[:count])
            hits += count

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))


@bounded
def test_the_least_recently_used_go_first_and_tails_before_heads(make, name):
    rig = make(room=14)
    rig.save(A)
    rig.save(B)
    assert rig.fetch(A) == 6
    rig.save(C)
    assert rig.announced[name] == {*A, *B[:2], *C}
    assert [rig.fetch(hashes) for hashes in (A, B, C)] == [6, 2, 6]


@bounded
def test_of_a_chain_that_does_not_fit_the_head_is_kept(make, name):
    rig = make(room=4)
    rig.save(B)
    rig.save(A)
    assert (rig.fetch(A), rig.fetch(B)) == (4, 0)
    assert rig.stats(name).dropped == 4


def test_calls_after_close_end_at_once(make):
    rig = make()
    rig.save(A)
    tiers = rig.tiers
    rig.close()
    assert tiers.save(A, range(6)).done()
    assert tiers.prefetch(A).take() == 0
    assert slot_references(tiers) == 0
