import asyncio
import dataclasses
import threading

import pytest
import torch

from pdmesh import (
    ConfigError,
    Connector,
    InvalidRequest,
    KVPool,
    LeaseLost,
    Manifest,
    Mismatch,
    ProtocolError,
    Timeout,
    Unavailable,
)
from tests.connector.conformance import connected
from tests.pools import LAYOUT, filled, open_descriptors, same, untouched
from tests.relay import free_port
from tests.waiting import until


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"dtype": "bfloat16"}, "dtype differs: 'bfloat16' here, 'float16' at the peer"),
        ({"block_size": 16}, "block_size differs: 16 here, 8 at the peer"),
        ({"layers": 2}, "layers differs: 2 here, 3 at the peer"),
        ({"kv_heads": 2}, "kv_heads differs: 2 here, 4 at the peer"),
        ({"page_format": "other"}, "page_format differs: 'other' here, 'kv' at the peer"),
        ({}, "model_id differs: 'b' here, 'a' at the peer"),
    ],
)
async def test_a_mismatch_names_the_field_moves_no_byte_and_frees_the_blocks(change, complaint):
    destination = KVPool(dataclasses.replace(LAYOUT, **change), 4)
    async with connected(None, destination, {"model_id": "a"}, {"model_id": "b"}) as (prefill, decode):
        lease = await prefill.offer([1])
        with pytest.raises(Mismatch, match=complaint):
            await decode.load(lease.manifest, [0])
        assert await lease.wait() == "released"
    assert untouched(destination)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"into": [32]}, "block 32 of `into` is outside"),
        ({"into": [-1]}, "block -1 of `into` is outside"),
        ({"into": [1, 1]}, "block 1 is in `into` twice"),
        ({"into": [0.5]}, "list of block numbers"),
        ({"into": [[0], 1]}, "list of block numbers"),
        ({"into": [0, 1, 2]}, "has 2 blocks"),
        ({"into": [0], "skip": 2}, "has 2 blocks"),
        ({"into": [0], "skip": -1}, "skip must be"),
        ({"into": [0], "timeout": float("nan")}, "timeout must be"),
    ],
)
async def test_a_bad_load_names_its_fault_and_still_releases(arguments, complaint):
    async with connected() as (prefill, decode):
        lease = await prefill.offer([1, 2])
        with pytest.raises(InvalidRequest, match=complaint):
            await decode.load(lease.manifest, **arguments)
        assert await lease.wait() == "released"
    assert untouched(decode.pool)


async def test_misuse_is_named():
    pool = filled()
    with pytest.raises(ConfigError, match="lease_seconds"):
        Connector(pool, lease_second=3)
    with pytest.raises(ConfigError, match="insecure"):
        await Connector(pool, listen="0.0.0.0:0").__aenter__()
    with pytest.raises(ProtocolError, match="not a manifest"):
        Manifest.from_bytes(b"junk")
    async with Connector(pool) as connector:
        with pytest.raises(InvalidRequest, match="outside the pool"):
            await connector.offer([32])
        lease = await connector.offer(torch.tensor([1]), ready=False)
        with pytest.raises(InvalidRequest, match="has 3 layers"):
            lease.mark_ready(layers=4)
        with pytest.raises(InvalidRequest, match="would block"):
            connector.load_sync(lease.manifest, [0])
        with pytest.raises(InvalidRequest, match="from_bytes"):
            await connector.load(lease.manifest.to_bytes(), [0])
    assert lease.outcome == "cancelled"
    with pytest.raises(InvalidRequest, match="not open"):
        await connector.offer([1])


async def test_a_reader_renews_its_lease_while_fifty_newer_ones_lapse():
    async with connected(owner={"lease_seconds": 1}) as (prefill, decode):
        old = await prefill.offer([1], ready=False)
        loading = asyncio.create_task(decode.load(old.manifest, [0]))
        old.mark_ready(layers=1)
        await until(lambda: not untouched(decode.pool))
        newer = [await prefill.offer([2]) for _ in range(50)]
        assert {await lease.wait() for lease in newer} == {"expired"}
        old.mark_ready()
        await loading
    assert same(prefill.pool, [1], decode.pool, [0])


async def test_a_manifest_may_be_written_and_loaded_before_its_offer():
    async with connected() as (prefill, decode):
        manifest = Manifest.from_bytes(Manifest(address=prefill.address, key="request 1").to_bytes())
        await decode.release(Manifest(address=prefill.address, key="only to connect"))
        with pytest.raises(Timeout, match="stage find"):
            await decode.load(Manifest(address=prefill.address, key="never offered"), [0], timeout=0.05)
        loading = asyncio.create_task(decode.load(manifest, [4, 5]))
        await decode.release(Manifest(address=prefill.address, key="declined early"))
        assert not loading.done()
        lease = await prefill.offer([7, 3], key="request 1")
        await loading
        assert await lease.wait() == (await prefill.offer([1], key="declined early")).outcome == "released"
        with pytest.raises(LeaseLost):
            await decode.load(manifest, [4, 5])
    assert same(prefill.pool, [7, 3], decode.pool, [4, 5])


async def test_a_manifest_from_before_a_restart_is_lost_and_the_next_one_works():
    listen = f"127.0.0.1:{free_port()}"
    async with Connector(KVPool(LAYOUT, 4)) as decode:
        async with Connector(filled(), listen=listen) as prefill:
            await decode.load((await prefill.offer([1])).manifest, [0])
            stale = (await prefill.offer([1])).manifest
        with pytest.raises(Unavailable, match=listen):
            await decode.load(stale, [0])
        async with Connector(filled(seed=1), listen=listen) as prefill:
            with pytest.raises(LeaseLost, match="restarted"):
                await decode.load(stale, [0])
            await decode.load((await prefill.offer([1])).manifest, [0])
    assert same(prefill.pool, [1], decode.pool, [0])


async def test_closing_ends_loads_releases_their_leases_and_leaves_nothing_running():
    threads, tasks = set(threading.enumerate()), asyncio.all_tasks()
    async with Connector(filled(), force_staging=True) as prefill:
        async with Connector(KVPool(LAYOUT, 4), transport="tcp", force_staging=True) as decode:
            lease = await prefill.offer([1], ready=False)
            lease.mark_ready(layers=1)
            loading = asyncio.create_task(decode.load(lease.manifest, [0]))
            await until(lambda: not untouched(decode.pool))
        with pytest.raises(Unavailable, match="closed"):
            await loading
        assert await lease.wait() == "released"
    assert asyncio.all_tasks() == tasks
    assert not [thread for thread in set(threading.enumerate()) - threads if "pdmesh" in thread.name]


@pytest.mark.parametrize(
    ("listen", "advertise", "shown"),
    [
        ("[::1]:0", None, "[::1]:"),
        ("localhost", None, "localhost:"),
        ("127.0.0.1:0", "localhost", "localhost:"),
    ],
)
async def test_any_form_of_address_carries_kv(listen, advertise, shown):
    async with connected(owner={"listen": listen, "advertise": advertise, "transport": "tcp"}) as (
        prefill,
        decode,
    ):
        lease = await prefill.offer([1])
        assert lease.manifest.address.startswith(shown)
        await decode.load(lease.manifest, [0])
    assert same(prefill.pool, [1], decode.pool, [0])


@pytest.mark.timeout(600)
@pytest.mark.parametrize("loads", [1000, pytest.param(50_000, marks=pytest.mark.system)])
async def test_small_reads_keep_descriptors_flat(loads):
    async with connected(filled(blocks=20), reader={"transport": "tcp"}) as (prefill, decode):

        async def load_often(block, times):
            for _ in range(times):
                await decode.load((await prefill.offer([block])).manifest, [block])

        await asyncio.gather(*(load_often(block, 10) for block in range(20)))
        before = open_descriptors()
        await asyncio.gather(*(load_often(block, loads // 20) for block in range(20)))
        assert open_descriptors() <= before + 4  # a second lane may have opened only now
    assert same(prefill.pool, range(20), decode.pool, range(20))


def test_a_hand_made_layout_is_checked_by_the_reader():
    def sent(layout):
        return Manifest.from_bytes(Manifest(address="127.0.0.1:1", layout=layout).to_bytes())

    assert sent({"layers": 2, "kv_heads": 4, "head_dim": 8}).layout.kv_heads == 4
    for layout in ("plain", {}, {"layers": 0, "kv_heads": 4, "head_dim": 8}):
        with pytest.raises(ProtocolError, match=r"not a manifest.*layout"):
            sent(layout)
    with pytest.raises(InvalidRequest, match="cannot be encoded"):
        sent(object())
