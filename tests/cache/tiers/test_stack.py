"""Tiers together, slow tiers, and loads by layer."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pdmesh import KVPool, TransferError
from pdmesh.cache.tiers import stack, tier
from pdmesh.config.schema import CacheConfig
from tests.cache.tiers.rig import Gate, chain, wait_for, writing
from tests.pools import LAYOUT

A, B = chain("a", 8), chain("b", 8)


@pytest.fixture(autouse=True)
def batches_of_two(monkeypatch):
    monkeypatch.setattr(tier, "BATCH_BYTES", 3 * LAYOUT.block_bytes - 1)


def test_no_setting_means_no_tiers():
    assert stack.Tiers.open(CacheConfig(), KVPool(LAYOUT, 1), print) is None


def test_each_block_comes_from_the_nearest_tier_and_then_stays_in_host_memory(rigs, tmp_path):
    rigs(disk_path=str(tmp_path)).save(A[2:5])
    rig = rigs(host_blocks=16, disk_path=str(tmp_path))
    rig.save(A[:2] + A[5:7])
    for key in A[5:7]:
        (tmp_path / "pdmesh-kv-v1" / f"{key.hex()}.kv").unlink()
    assert rig.fetch(A) == 7
    assert (rig.stats("host").hits, rig.stats("disk").hits) == (4, 3)
    assert rig.fetch(A) == 7
    assert (rig.stats("host").hits, rig.stats("disk").hits) == (11, 3)


def test_a_save_reaches_the_disk_even_if_the_host_tier_has_it(rigs, tmp_path):
    rig = rigs(host_blocks=16, disk_path=str(tmp_path))
    rig.save(A)
    (tmp_path / "pdmesh-kv-v1" / f"{A[3].hex()}.kv").unlink()
    rig.save(A)
    assert rigs(disk_path=str(tmp_path)).fetch(A) == 8


def test_a_slow_tier_gives_what_has_arrived_and_is_skipped_while_it_hangs(rigs, tmp_path):
    rig = rigs(disk_path=str(tmp_path), prefetch_seconds=0.5)
    rig.save(A)
    gate = Gate(rig.tier("disk"), "_fetch", after=5)
    assert rig.fetch(A) == 4
    assert rig.stats("disk").errors == 1
    wait_for(lambda: rig.tiers.prefetch(B).done.done())
    gate.opened.set()
    wait_for(lambda: rig.fetch(A) == 8)


def test_a_hung_disk_holds_neither_the_pool_nor_the_host_tier(rigs, tmp_path):
    rig = rigs(host_blocks=8, disk_path=str(tmp_path), buffer_mib=8 * LAYOUT.block_bytes / 2**20)
    gate = Gate(rig.tier("disk"), "write")
    for number in range(5):
        rig.save(chain(number, 8), wait=False)
        assert rig.fetch(chain(number, 8)) == 8
    assert rig.stats("disk").dropped == 32
    gate.opened.set()
    wait_for(lambda: not writing(rig.tiers))
    assert rigs(disk_path=str(tmp_path)).fetch(chain(0, 8)) == 8


def test_closing_does_not_wait_for_a_hung_disk(rigs, tmp_path, monkeypatch):
    monkeypatch.setattr(stack, "CLOSE_SECONDS", 0.01)
    rig = rigs(disk_path=str(tmp_path))
    gates = [Gate(rig.tier("disk"), method) for method in ("write", "read")]
    rig.save(A, wait=False)
    prefetch = rig.tiers.prefetch(A)
    rig.tiers.close()
    assert prefetch.done.done()
    prefetch.close()
    for gate in gates:
        gate.opened.set()
    monkeypatch.undo()


def test_a_prefix_longer_than_the_buffer_is_cut_short(rigs, tmp_path):
    rigs(disk_path=str(tmp_path)).save(A)
    assert rigs(disk_path=str(tmp_path), buffer_mib=5 * LAYOUT.block_bytes / 2**20).fetch(A) == 5


def test_first_layers_can_be_used_while_later_ones_are_copied(rigs):
    rig = rigs(host_blocks=8, layout=dataclasses.replace(LAYOUT, layers=8))
    rig.save(A)
    gate = Gate(rig.tiers._loads, "load", after=1)
    prefetch = rig.tiers.prefetch(A)
    load = prefetch.load(0, range(8))
    prefetch.close()
    load.wait(1)
    assert [bool(rig.pool.layer(layer).view(torch.uint8).any()) for layer in range(4)] == [1, 1, 0, 0]
    with ThreadPoolExecutor(1) as model:
        waiting = model.submit(lambda: (load.wait(2), gate.opened.is_set()))
        threading.Timer(0.05, gate.opened.set).run()
        assert waiting.result(60)[1]
    load.wait(7)
    assert rig.holds(A, range(8))


def test_a_failed_copy_fails_a_load_but_not_a_save(rigs):
    rig = rigs(host_blocks=16)
    rig.save(A)
    outside = [rig.pool.blocks]
    prefetch = rig.tiers.prefetch(A)
    load = prefetch.load(0, outside)
    prefetch.close()
    with pytest.raises(TransferError, match="could not be copied"):
        load.wait(0)
    assert isinstance(load.done.exception(60), TransferError)
    assert rig.tiers.save(B[:1], outside).result(60) is None
    assert (rig.fetch(B), rig.stats("host").errors) == (0, 1)


def test_copy_threads_start_no_team_of_their_own(rigs):
    before, seen = torch.get_num_threads(), []
    rigs(host_blocks=1).tiers._saves.copier.submit(lambda: seen.append(torch.get_num_threads())).result()
    with ThreadPoolExecutor(1) as later:
        assert (seen, later.submit(torch.get_num_threads).result()) == ([1], before)
