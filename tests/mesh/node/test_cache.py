"""The prefix cache through real nodes: what is computed, what moves, what is reported, and what is shared."""

import asyncio
import itertools
import math
import os
import signal

import pytest

import pdmesh
from tests.cache.tiers.conftest import server  # noqa: F401
from tests.cache.tiers.rig import writing
from tests.launch.processes import command, says
from tests.mesh.meshes import (
    BLOCK_BYTES,
    B,
    ask,
    computing,
    idle,
    node,
    pair,
    prompt_of,
    shows,
    status_of,
    warm,
)
from tests.models import greedy, reference_model, tiny_model
from tests.waiting import until

PROMPT = prompt_of(4 * B + 1)


@pytest.mark.parametrize(
    ("length", "transport"),
    [*((length, "shm") for length in (1, B - 1, B, B + 1, 3 * B - 1, 3 * B, 3 * B + 1)), (3 * B, "tcp")],
)
async def test_boundaries_cold_partly_and_fully_cached_on_each_side(transport, length):
    prompt, usable = prompt_of(length), (length - 1) // B
    prefixes = sorted({0, min(B, length), length})
    async with pair({"scheduler.token_budget": B + 8}, {"transfer.transport": transport}) as mesh:
        for max_tokens in (1, 2, B + 1):
            reference = await ask(mesh.decode, prompt, max_tokens=max_tokens)
            for at_prefill, at_decode in itertools.product(prefixes, repeat=2):
                salt = f"{max_tokens} {at_prefill} {at_decode}"
                for daemon, tokens in ((mesh.prefill, at_prefill), (mesh.decode, at_decode)):
                    if tokens:
                        await ask(daemon, prompt[:tokens], max_tokens=1, cache_salt=salt)
                with computing(mesh.prefill) as by_prefill, computing(mesh.decode) as by_decode:
                    result = await ask(mesh.router, prompt, max_tokens=max_tokens, cache_salt=salt)

                # For one token the decode node takes no blocks, and so looks for none.
                have = min(at_decode // B, usable) if max_tokens > 1 else 0
                cached = B * max(have, min(at_prefill // B, usable))
                moved = math.ceil(length / B) - have if max_tokens > 1 else 0
                assert result == reference
                assert (result.handoff.outcome, result.handoff.nbytes) == ("split", moved * BLOCK_BYTES)
                assert result.cached == cached
                assert (sum(by_prefill), sum(by_decode)) == (length - cached, max_tokens - 1)


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_usage_counts_reuse_on_either_side_and_never_a_hand_off(role):
    other = "decode" if role == "prefill" else "prefill"
    async with pair(**{other: {"cache.prefix_caching": False}}) as mesh:
        cold, again = await warm(mesh.router, PROMPT), await warm(mesh.router, PROMPT)
        assert cold == again
        assert (cold.cached, cold.handoff.nbytes) == (0, 5 * BLOCK_BYTES)
        assert (again.cached, again.handoff.nbytes) == (4 * B, (1 if role == "decode" else 5) * BLOCK_BYTES)


async def test_a_first_token_that_ends_the_answer_still_reports_reuse():
    async with pair() as mesh:
        await warm(mesh.prefill, PROMPT)
        result = await warm(mesh.router, PROMPT, logit_bias={122: 100}, stop="z")
        assert (len(result.tokens), result.cached) == (1, 4 * B)


async def test_a_prefill_nodes_hit_does_not_count_if_its_kv_never_came():
    patience = {"transfer.timeout_seconds": 0.5, "transfer.silence_seconds": 0.5}
    async with pair(decode=patience, relayed=True) as mesh:
        reference = await warm(mesh.prefill, PROMPT)
        mesh.relay.hold(after=5000)
        result = await warm(mesh.router, PROMPT)
        assert (result, result.handoff.outcome, result.cached) == (reference, "recomputed", 0)
        again = await warm(
            mesh.decode, PROMPT
        )  # what it caches is what it computed, not the half-read blocks
        assert (again, again.cached) == (reference, 4 * B)


@pytest.mark.parametrize("ending", ["abort", "first token", "revoked"])
async def test_a_load_that_was_not_confirmed_leaves_nothing_cached(ending):
    async with pair(relayed=True) as mesh:
        reference = await ask(mesh.decode, PROMPT)
        before = (await status_of(mesh.decode))["blocks"]["cached"]
        mesh.relay.corrupt(after=100)
        mesh.relay.hold(after=200)
        options = {"logit_bias": {122: 100}, "stop": "z"} if ending == "first token" else {}
        request = asyncio.create_task(warm(mesh.router, PROMPT, **options))
        if ending != "first token":
            await asyncio.to_thread(mesh.relay.holding.wait)
        if ending == "abort":
            request.cancel()
        if ending == "revoked":  # every byte then arrives, and only the owner's word is missing
            mesh.prefill._service.connector.owner.close()
            mesh.relay.resume()
            assert await request == reference
        await asyncio.wait([request])
        mesh.relay.resume()
        await idle(mesh.router)
        if ending != "revoked":
            assert (await status_of(mesh.decode))["blocks"]["cached"] == before
        assert await warm(mesh.decode, PROMPT) == reference


async def test_only_equal_salts_share_blocks():
    async with pair() as mesh:
        salts = [None, "a", "A", "a ", "null"]
        results = [await ask(mesh.router, PROMPT, cache_salt=salt) for salt in salts * 2]
        assert [result.cached for result in results] == [0] * 5 + [4 * B] * 5
        assert [result.handoff.nbytes // BLOCK_BYTES for result in results] == [5] * 5 + [1] * 5
        assert results == results[:1] * 10


async def test_one_folder_gives_no_hit_across_weights_or_dtypes(tmp_path):
    """The two half-precision types have pages of one size, and so have the two sets of weights."""
    one, other = tiny_model(tmp_path / "one", seed=1), tiny_model(tmp_path / "other", seed=2)
    shared = {"model.engine": "torch", "cache.disk_path": tmp_path / "kv"}
    cached = []
    for name, dtype in ((one, "float16"), (other, "float16"), (one, "bfloat16"), (one, "float16")):
        async with node("both", shared | {"model.name": name, "model.dtype": dtype}) as daemon:
            cached.append((await warm(daemon, PROMPT, max_tokens=1)).cached)
            await shows(daemon, "both", lambda status: status["tiers"]["disk"]["blocks"] >= 4)
    assert cached == [0, 0, 0, 4 * B]


async def test_up_finds_on_disk_what_a_process_with_another_hash_seed_wrote(tmp_path):
    async with node("both", {"cache.disk_path": tmp_path}) as writer:
        reference = await ask(writer, PROMPT, cache_salt="tenant")
    tiers = [f"--set=cache.{each}" for each in ("blocks=64", "host_blocks=16", f"disk_path={tmp_path}")]
    environment = os.environ | {"PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"}
    async with command("up", "--engine=sim", "--port=0", *tiers, env=environment) as up:
        client = pdmesh.Client((await says(up, r"is ready at (\S+)"))[1])
        results = [await ask(client, PROMPT, cache_salt=salt) for salt in ("tenant", "another")]
        assert results == [reference] * 2
        assert [(each.cached, each.handoff.nbytes // BLOCK_BYTES) for each in results] == [(4 * B, 1), (0, 5)]
        for name in ("prefill-0", "decode-0"):
            status = await shows(client, name, lambda status: status["tiers"]["disk"]["blocks"] == 8)
            assert (status["tiers"]["disk"]["hits"], status["tiers"]["host"]["blocks"]) == (4, 8)
        await idle(client)
        up.send_signal(signal.SIGINT)
        assert await up.wait() == 0


@pytest.mark.parametrize("source", ["pool", "host", "disk", pytest.param("store", marks=pytest.mark.system)])
async def test_a_real_models_answer_is_the_same_from_every_tier(source, tmp_path, request):
    name = tiny_model(tmp_path / "model")
    expected = greedy(reference_model(name), PROMPT, 8, eos_token_id=None)
    settings = {"model.engine": "torch", "model.name": name, "model.dtype": "float32", "cache.blocks": 5}
    settings |= {
        "host": {"cache.host_blocks": 32},
        "disk": {"cache.disk_path": tmp_path / "kv"},
        "store": source == "store" and {"cache.store_url": request.getfixturevalue("server").url},
    }.get(source, {})
    settings["cache.prefetch_seconds"] = 60

    async with pair(settings, settings) as mesh:
        cold = await warm(mesh.router, PROMPT, ignore_eos=True)
        if source != "pool":
            await settled(mesh)
            await ask(mesh.router, prompt_of(4 * B + 1, 1), ignore_eos=True)  # it takes both whole pools
            await settled(mesh)
        again = await warm(mesh.router, PROMPT, ignore_eos=True)
        for daemon in (mesh.prefill, mesh.decode):
            hits = {tier: counts["hits"] for tier, counts in (await status_of(daemon))["tiers"].items()}
            assert hits == ({} if source == "pool" else {source: 4})
        assert not any((await status_of(mesh.prefill))["peer_fetches"].values())
    assert cold.tokens == again.tokens == expected
    assert (cold.cached, again.cached, cold.handoff.nbytes) == (0, 4 * B, 5 * again.handoff.nbytes)


async def test_a_real_models_answer_is_the_same_from_a_peer(tmp_path):
    name = tiny_model(tmp_path)
    settings = {"model.engine": "torch", "model.name": name, "model.dtype": "float32"}
    async with node("both", settings) as owner, node("both", settings) as replica:
        await warm(owner, PROMPT)
        result = await warm(replica, PROMPT, peer=owner.address, ignore_eos=True)
    assert result.tokens == greedy(reference_model(name), PROMPT, 8, eos_token_id=None)
    assert result.cached == 4 * B


async def settled(mesh):
    """Wait until every released block is in the tiers."""
    await idle(mesh.router)
    await until(lambda: not any(writing(each._service.engine._tiers) for each in (mesh.prefill, mesh.decode)))
