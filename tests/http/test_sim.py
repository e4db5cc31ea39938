"""A sim node's admin route, and the modes, delays and failures that it sets."""

import asyncio

import pytest

from tests.http.calls import CHAT, fetch
from tests.mesh.meshes import FOREVER, ask, node, pair, shows

ADMIN = "/admin/config"
HELLO = {"prompt": "Hello", "max_tokens": 2}


async def test_only_a_sim_node_has_the_route_and_the_api_key_guards_it(mesh):
    assert (await fetch(mesh.router, ADMIN))[0] == 404
    async with node("both", {"security.api_key": "k", "sim.seed": 3}) as daemon:
        assert (await fetch(daemon, ADMIN, {"mode": "echo"}))[0] == 401
        _, settings = await fetch(daemon, ADMIN, headers={"Authorization": "Bearer k"})
    assert (settings["seed"], settings["mode"]) == (3, "random")


async def test_a_change_takes_any_spelling_and_keeps_the_other_keys():
    async with node("both", {"sim.prefill_overhead": 1}) as daemon:
        change = {"inter-token-latency": "0.002s", "sim.mode": "ECHO", "failure_types": "rate_limit"}
        status, settings = await fetch(daemon, ADMIN, change)
        assert await fetch(daemon, ADMIN) == await fetch(daemon, ADMIN, settings) == (status, settings)
    expected = {
        "inter_token_latency": 2,
        "mode": "echo",
        "failure_types": ["rate_limit"],
        "prefill_overhead": 1,
    }
    assert expected.items() <= settings.items()


async def test_a_refused_change_names_the_cause_and_changes_nothing():
    refused = {
        "did you mean 'sim.inter_token_latency'": {"inter_token_latenc": 1},
        "sim.inter_token_latency cannot be -1": {"inter_token_latency": -1},
        "sim.layers cannot change": {"layers": 9},
        "sim.seed cannot change": {"seed": 9},
        "with and without": {"sim.mode": "random"},
        "unknown key": {"cache.blocks": 1},
    }
    async with node("both") as daemon:
        before = await fetch(daemon, ADMIN)
        for cause, change in refused.items():
            status, body = await fetch(daemon, ADMIN, {"mode": "echo"} | change)
            assert status == 400
            assert cause in body["error"]["message"]
        assert (await fetch(daemon, ADMIN, b"[]"))[0] == 400
        assert await fetch(daemon, ADMIN) == before


@pytest.mark.parametrize(
    ("role", "key"),
    [
        ("prefill", "time_to_first_token"),
        ("decode", "kv_cache_transfer_latency"),
        ("decode", "inter_token_latency"),
    ],
)
async def test_a_new_delay_holds_up_the_next_request(mesh, role, key):
    daemon = getattr(mesh, role)
    await fetch(daemon, ADMIN, {key: 250})
    clock = asyncio.get_running_loop().time
    began = clock()
    await ask(mesh.router, "Hello", max_tokens=2)
    assert clock() - began >= 0.24


async def test_a_client_that_leaves_ends_a_long_transfer():
    async with pair(decode={"sim.kv_cache_transfer_latency": FOREVER}) as mesh:
        asking = asyncio.create_task(ask(mesh.router, "Hello"))
        await shows(mesh.router, "decode", lambda status: any(status["kv_bytes_read"].values()))
        assert not asking.done()
        asking.cancel()
        with pytest.raises(asyncio.CancelledError):
            await asking


async def test_echo_mode_answers_with_the_prompt_or_the_last_message(mesh):
    for daemon in (mesh.prefill, mesh.decode):
        await fetch(daemon, ADMIN, {"mode": "echo"})
    prompt = "Héllo, for longer than a block"
    whole = await ask(mesh.router, prompt, max_tokens=99)
    assert (whole.text, whole.finish_reason, whole.handoff.outcome) == (prompt, "stop", "split")
    assert (await ask(mesh.router, "abc", max_tokens=7, ignore_eos=True)).text == "abcabca"
    assert (await ask(mesh.router, messages=CHAT, max_tokens=99)).text == CHAT[-1]["content"]


async def test_each_injected_failure_has_its_status():
    statuses = {"rate_limit": 429, "invalid_api_key": 401, "context_length": 400, "server_error": 503}
    async with node("both", {"sim.failure_injection_rate": 100}) as daemon:
        for name, expected in (statuses | {"invalid_request": 400, "model_not_found": 404}).items():
            await fetch(daemon, ADMIN, {"failure_types": [name]})
            status, body = await fetch(daemon, "/v1/completions", HELLO)
            assert (status, name in body["error"]["message"]) == (expected, True)
        await fetch(daemon, ADMIN, {"failure_injection_rate": 0})
        assert (await fetch(daemon, "/v1/completions", HELLO))[0] == 200


async def test_the_same_seed_gives_the_same_failures_and_answers():
    async def run(seed):
        async with node("both", {"sim.failure_injection_rate": 50, "sim.seed": seed}) as daemon:
            replies = [await fetch(daemon, "/v1/completions", HELLO | {"max_tokens": 6}) for _ in range(30)]
        return [body["choices"][0]["text"] if status == 200 else status for status, body in replies]

    first = await run(1)
    assert 8 <= sum(isinstance(each, int) for each in first) <= 22
    assert len({each for each in first if isinstance(each, str)}) > 1
    assert first == await run(1) != await run(2)
