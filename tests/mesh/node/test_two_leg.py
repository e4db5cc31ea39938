"""The two-leg protocol between nodes: exact answers, freed blocks, and tickets that cannot be trusted."""

import asyncio
import math
import socket
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

import pdmesh
from pdmesh.control.keys import Keys
from pdmesh.mesh.node import two_leg
from pdmesh.request import Sent
from pdmesh.text.tokenizer import ByteTokenizer
from tests.mesh.meshes import (
    BLOCK_BYTES,
    FOREVER,
    B,
    ask,
    asked,
    computing,
    idle,
    node,
    prompt_of,
    shows,
    status_of,
    warm,
)

PROMPT = prompt_of(4 * B + 3)
SECRET = {"security.secret": "the secret of this mesh"}
HOUR = 3600


@asynccontextmanager
async def nodes(prefill=None, decode=None):
    """Leases last an hour, so only a release frees their blocks."""
    async with (
        node("prefill", {"transfer.lease_seconds": HOUR} | (prefill or {})) as first,
        node("decode", decode) as second,
    ):
        yield first, second


async def first_leg(prefill, prompt=PROMPT, **options):
    return await asked(prefill, prompt, {"cache_salt": None} | options, remote_decode=True)


async def second_leg(decode, ticket, prompt=PROMPT, **options):
    return await asked(decode, prompt, {"cache_salt": None} | options, ticket=ticket)


async def both_legs(prefill, decode, prompt=PROMPT, **options):
    return await second_leg(decode, (await first_leg(prefill, prompt, **options)).ticket, prompt, **options)


def signed(ticket, secret=None, **changes):
    ticket = replace(ticket, **changes)
    return replace(ticket, signature=Keys(secret).sign("ticket", two_leg._signed_bytes(ticket)))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_boundaries(transport):
    async with nodes(SECRET, SECRET | {"transfer.transport": transport}) as (prefill, decode):
        for length in (1, 2, B - 1, B, B + 1, B + 2, 3 * B):
            for max_tokens in (1, B + 1):
                prompt, salt = prompt_of(length), f"{length} {max_tokens}"
                with computing(decode) as counts:
                    result = await both_legs(prefill, decode, prompt, max_tokens=max_tokens, cache_salt=salt)
                assert (result, counts) == (
                    await ask(decode, prompt, max_tokens=max_tokens),
                    [1] * max_tokens,
                )
                assert result.handoff.outcome == "split"
                assert result.handoff.nbytes == math.ceil((length - 1) / B) * BLOCK_BYTES
        assert (await status_of(prefill))["leases_ended"] == {"released": 14, "expired": 0, "cancelled": 0}


async def test_the_second_leg_samples_the_first_token_under_its_own_options():
    async with nodes() as (prefill, decode):
        for options in (
            {"temperature": 1, "seed": 3, "n": 3, "logprobs": 2, "repetition_penalty": 2},
            {"logit_bias": {ByteTokenizer.EOS: 100}},
            {"logit_bias": {ByteTokenizer.EOS: 100}, "min_tokens": 4},
        ):
            leg = await first_leg(prefill, **options)
            assert {len(choice) for choice in leg.choices.values()} == {1}
            assert await second_leg(decode, leg.ticket, **options) == await ask(decode, PROMPT, **options)


async def test_usage_counts_hits_on_either_side_and_never_the_transfer():
    async with nodes() as (prefill, decode):
        seen = []
        for salt, warmed in (("cold", None), ("there", prefill), ("here", decode)):
            if warmed:
                await warm(warmed, PROMPT[: 3 * B], max_tokens=1, cache_salt=salt)
            leg = await first_leg(prefill, cache_salt=salt)
            result = await second_leg(decode, leg.ticket, cache_salt=salt)
            seen.append((leg.cached, result.cached, result.handoff.nbytes // BLOCK_BYTES))
        assert seen == [(0, 0, 5), (3 * B, 3 * B, 5), (0, 3 * B, 2)]


async def test_a_full_hit_reads_nothing_and_still_releases():
    async with nodes() as (prefill, decode):
        prompt = prompt_of(2 * B + 1)
        reference = await warm(decode, prompt)
        result = await both_legs(prefill, decode, prompt)
        assert (result, result.handoff.nbytes, result.handoff.transport) == (reference, 0, None)


@pytest.mark.parametrize("ending", ["invalid", "untokenised", "overloaded", "draining", "abort", "declined"])
async def test_a_second_leg_that_gets_nowhere_releases(ending):
    small = {"cache.blocks": 5, "scheduler.max_waiting": 1, "sim.inter_token_latency": FOREVER}
    async with nodes(decode=small | {"routing.prefill_wait_seconds": HOUR}) as (prefill, decode):
        hog = decode.generate(PROMPT, max_tokens=8)
        await anext(hog)
        queued = asyncio.create_task(both_legs(prefill, decode))
        await shows(decode, "decode", lambda status: status["waiting"])
        ticket = (await first_leg(prefill)).ticket
        if ending == "draining":
            drain = asyncio.create_task(decode._service.drain(HOUR))
            await shows(decode, "decode", lambda status: status["state"] == "draining")
        if ending == "abort":
            queued.cancel()
        elif ending == "declined":
            decode._service.decline(ticket)
        else:
            error = {"overloaded": pdmesh.Overloaded, "draining": pdmesh.Unavailable}
            prompt = {"invalid": [999], "untokenised": "x" * 2**24}.get(ending, PROMPT)
            with pytest.raises(error.get(ending, pdmesh.InvalidRequest)):
                await second_leg(decode, ticket, prompt)
        await shows(prefill, "prefill", lambda status: status["leases"] == 1)
        decode._service.decline(ticket)
        queued.cancel()
        await asyncio.wait([queued])
        await hog.aclose()
        if ending == "draining":
            await drain


async def test_a_first_leg_that_is_aborted_or_makes_no_sense_keeps_nothing():
    async with nodes({"sim.prefill_time_per_token": FOREVER}) as (prefill, _):
        leg = asyncio.create_task(first_leg(prefill))
        await shows(prefill, "prefill", lambda status: status["running"])
        leg.cancel()
        with pytest.raises(pdmesh.InvalidRequest, match="remote decode"):
            await asked(prefill, PROMPT, remote_decode=True, sent=(Sent([97]),))


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("spent", "LeaseLost: the ticket is spent or has lapsed"),
        ("lapsed", "LeaseLost: the ticket is spent or has lapsed"),
        ("prompt", "Mismatch: the ticket is for another prompt"),
        ("salt", "Mismatch: the ticket is for another prompt"),
        ("unlike", "Mismatch: dtype differs"),
    ],
)
async def test_a_ticket_of_no_use_leads_to_a_recompute(trouble, reason):
    settings = {"lapsed": {"transfer.lease_seconds": 0.05}, "unlike": {"model.dtype": "float16"}}
    async with nodes(settings.get(trouble)) as (prefill, decode):
        prompt, salt = prompt_of(len(PROMPT), trouble == "prompt"), "other" if trouble == "salt" else None
        ticket = (await first_leg(prefill, prompt, cache_salt=salt)).ticket
        if trouble == "spent":
            await second_leg(decode, ticket)
        elif trouble == "lapsed":
            await idle(prefill)
        result = await second_leg(decode, ticket)
        assert (result, result.handoff.outcome) == (await ask(decode, PROMPT), "recomputed")
        assert result.handoff.reason.startswith(reason)


async def test_one_ticket_used_twice_at_once_gives_two_right_answers():
    async with nodes() as (prefill, decode):
        ticket = (await first_leg(prefill)).ticket
        results = await asyncio.gather(second_leg(decode, ticket), second_leg(decode, ticket))
        assert results == [await ask(decode, PROMPT)] * 2


async def test_a_forged_ticket_dials_nothing():
    async with nodes(SECRET, SECRET | {"transfer.silence_seconds": 1}) as (prefill, decode):
        reference, ticket = await ask(decode, PROMPT), (await first_leg(prefill)).ticket
        with socket.create_server(("127.0.0.1", 0)) as bait:
            port = bait.getsockname()[1]
            for forged in (
                replace(ticket, port=port),
                signed(ticket, port=port),
                signed(ticket, "another secret", port=port),
                replace(ticket, host="127.0.0.2"),
                replace(ticket, epoch="0"),
                replace(ticket, lease="0" * 32),
                replace(ticket, prompt_hash="0"),
                replace(ticket, signature="\ud800é"),
            ):
                result = await second_leg(decode, forged)
                assert (result, result.handoff.outcome) == (reference, "recomputed")
                assert "signature is wrong" in result.handoff.reason
            bait.setblocking(False)
            with pytest.raises(BlockingIOError):
                bait.accept()
        assert (await second_leg(decode, replace(ticket, blocks=[]))).handoff.outcome == "split"


async def test_without_a_secret_only_loopback_is_dialled(monkeypatch):
    async with nodes() as (prefill, decode):
        ticket, dialled = (await first_leg(prefill)).ticket, []

        async def connect(address):
            dialled.append(address.host)
            raise pdmesh.Unavailable("this test dials nothing")

        with monkeypatch.context() as patch:
            patch.setattr(decode._service._two_leg._endpoint, "connect", connect)
            for host in ("192.0.2.1", "2001:db8::1", "0.0.0.0", "localhost.invalid", "127.0.0.1.invalid", ""):
                result = await second_leg(decode, signed(ticket, host=host))
                assert "not loopback" in result.handoff.reason
        assert not dialled
        assert (await second_leg(decode, signed(ticket, host="localhost"))).handoff.outcome == "split"


async def test_without_a_secret_the_owner_lends_only_for_the_leases_own_prompt():
    async with nodes() as (prefill, decode):
        theirs, mine = [
            (await first_leg(prefill, each)).ticket for each in (prompt_of(len(PROMPT), 1), PROMPT)
        ]
        result = await second_leg(decode, signed(theirs, prompt_hash=mine.prompt_hash))
        assert (result, result.handoff.outcome) == (await ask(decode, PROMPT), "recomputed")
        assert not any((await status_of(decode))["kv_bytes_read"].values())
        decode._service.decline(mine)


async def test_two_nodes_full_of_each_others_tickets_let_go():
    full = {"cache.blocks": 5, "transfer.lease_seconds": HOUR, "routing.prefill_wait_seconds": 0.05}
    async with nodes(full, full) as (one, other):
        reference = await ask(one, PROMPT)
        legs = await first_leg(one), await first_leg(other)
        results = await asyncio.gather(second_leg(other, legs[0].ticket), second_leg(one, legs[1].ticket))
        assert results == [reference] * 2
        assert any("for blocks on the decode node" in (result.handoff.reason or "") for result in results)


async def test_64_two_leg_and_ordinary_requests_through_room_for_two():
    small = {"cache.blocks": 6, "routing.prefill_wait_seconds": 0.05}
    async with nodes(small, small) as (prefill, decode), node("both") as lone:
        ways = [
            lambda prompt: both_legs(prefill, decode, prompt),
            lambda prompt: asked(decode, prompt, prefill=prefill.address),
            lambda prompt: both_legs(decode, prefill, prompt),
            lambda prompt: asked(decode, prompt, {"cache_salt": None}, peer=prefill.address),
        ]
        prompts = [prompt_of(2 * B + number % 8, number) for number in range(64)]
        async with asyncio.timeout(60):
            results = await asyncio.gather(*(ways[at % 4](prompt) for at, prompt in enumerate(prompts)))
        assert results == [await ask(lone, prompt) for prompt in prompts]
