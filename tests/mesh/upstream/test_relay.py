"""Requests and replies on their way through a router and nodes beside servers."""

import asyncio
import subprocess
import sys

import pytest

import pdmesh
from pdmesh.mesh.protocol.messages import Generate
from pdmesh.mesh.protocol.relay import Relay
from pdmesh.mesh.protocol.relayed_generate import as_relay
from pdmesh.request import Sent
from tests.mesh.upstream.conftest import CHAT, chat, text_of
from tests.mesh.upstream.stand_in import ANSWER
from tests.waiting import until

SPLIT = {"outcome": "split", "transport": "tcp", "nbytes": 7}


@pytest.fixture
async def pair(fleet):
    return await fleet.add("prefill"), await fleet.add("decode")


async def test_unknown_options_and_fields_pass_through(fleet, pair):
    body = {"prompt": "Hi", "never_heard_of": {"b": [1, 2.5, None], "a": "é"}}
    reply = await fleet.whole(body)
    assert (reply["choices"][0]["text"], reply["news"]) == (ANSWER, 1)
    assert SPLIT.items() <= reply["handoff"].items()
    assert "kv_transfer_params" not in reply
    for server in pair:
        assert list(server.requests[0]["never_heard_of"].items()) == list(body["never_heard_of"].items())
    assert pair[0].requests[0]["max_tokens"] == 1
    assert (await fleet.status(pair[1]))["kv_bytes_read"] == {"tcp": 7}


@pytest.mark.parametrize("direct", [False, True])
async def test_a_clients_transfer_fields_reach_no_server(fleet, direct):
    server = await fleet.add("both")
    evil = {"do_remote_prefill": True, "remote_host": "127.0.0.9"}
    body = {"prompt": "Hi", "kv_transfer_params": evil, "bootstrap_host": "127.0.0.9", "bootstrap_room": 1}
    extra = {"kv_transfer_params": evil, "kv_cache_report_mode": "full", "a": 1}
    await fleet.whole(body | {"routed_dp_rank": 1, "vllm_xargs": extra}, at=direct and server.node)
    assert server.requests == [{"model": "model", "prompt": "Hi", "vllm_xargs": {"a": 1}}]


async def test_a_servers_own_routes_are_not_relayed(fleet):
    server = await fleet.add("both")
    await fleet.whole({"lora_name": "a"}, "/v1/load_lora_adapter", 404)
    with pytest.raises(pdmesh.InvalidRequest, match="not relayed"):  # nor over the control plane
        await anext(server.node._service.relay(Relay("/v1/load_lora_adapter", b"{}")))
    assert server.requests == []
    assert await fleet.whole({"prompt": "a"}, "/tokenize") == {"tokens": [97, 1]}


@pytest.mark.parametrize("asked", [False, True])
async def test_a_stream_has_ids_and_usage_only_if_asked(fleet, pair, asked):
    events = await fleet.events(chat(return_token_ids=asked, stream_options={"include_usage": asked}), CHAT)
    assert text_of(events) == ANSWER
    assert events[0]["choices"][0]["delta"]["role"] == "assistant"
    assert ("usage" in events[-1], "prompt_token_ids" in events[0]) == (asked, asked)
    assert ("token_ids" in events[1]["choices"][0]) == asked
    assert SPLIT.items() <= events[-2 if asked else -1]["handoff"].items()


async def test_a_responses_stream(fleet, pair):
    events = await fleet.events({"input": "Hi"}, "/v1/responses")
    assert "".join(event.get("delta", "") for event in events) == ANSWER
    assert events[-1]["response"]["handoff"]["outcome"] == "split"
    assert pair[0].requests[0]["max_output_tokens"] == 1


async def test_both_legs_start_at_once_and_a_disconnect_aborts_both(fleet, pair):
    pair[0].stop_at = 0
    asking = asyncio.create_task(fleet.whole({"prompt": "Hi"}))
    await until(lambda: all(server.open for server in pair))
    asking.cancel()
    await until(lambda: not any(server.open for server in pair))


async def test_with_another_connector_the_legs_go_in_turn(fleet):
    prefill, decode = [await fleet.add(role, connector="nixl") for role in ("prefill", "decode")]
    assert (await fleet.whole({"prompt": "Hi"}))["handoff"]["transport"] == "nixl"
    assert decode.requests[0]["kv_transfer_params"] == {"do_remote_prefill": True, "ticket": prefill.url}


@pytest.mark.parametrize("connector", ["pdmesh", "nixl"])
async def test_only_pdmeshs_adapter_splits_several_sequences(fleet, connector):
    for role in ("prefill", "decode"):
        await fleet.add(role, connector=connector)
    options = [{"prompt": [[2]]}, {"prompt": [[2], [3]]}, {"n": 2}, {"use_beam_search": True}]
    outcomes = [(await fleet.whole({"prompt": "Hi"} | each))["handoff"]["outcome"] for each in options]
    several = "split" if connector == "pdmesh" else "local"
    assert outcomes == ["split", several, several, "local"]


async def test_a_refusal_is_the_servers_own_and_is_not_retried(fleet, pair):
    for server in pair:
        server.status = 422
    assert await fleet.whole({"prompt": "Hi"}, status=422) == {"error": {"message": "as told", "code": 422}}
    assert len(pair[0].requests) == 1


async def test_generate_and_metrics(fleet, pair):
    chunks = [chunk async for chunk in fleet.router.generate("Hi", max_tokens=4)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].usage) == ("Once", pdmesh.Usage(3, 4))
    assert [token for chunk in chunks for token in chunk.token_ids] == list(b"Once")
    await fleet.whole({"prompt": "Hi", "max_tokens": 5})
    async with fleet.http.get(fleet.router.url + "/metrics") as response:
        lines = (await response.text()).splitlines()
    figures = {line.partition("{")[0]: float(line.split()[-1]) for line in lines if 'role="router"' in line}
    assert (figures["vllm:generation_tokens_total"], figures["vllm:prompt_tokens_total"]) == (9, 6)
    assert figures["vllm:time_to_first_token_seconds_count"] == 1


async def test_generate_has_token_ids_with_any_option_and_as_many_as_fit(fleet, pair):
    for prompt in ("Hi", [*b"Hi", 1]):
        chunks = [chunk async for chunk in fleet.router.generate(prompt, presence_penalty=1)]
        assert bytes(token for chunk in chunks for token in chunk.token_ids) == ANSWER.encode()
        assert pair[1].requests[-1]["max_tokens"] == 3000 - 3
    with pytest.raises(pdmesh.InvalidRequest, match="takes no sent"):
        as_relay(Generate("Hi", sent=(Sent([1]),)), None)


async def test_a_prompt_that_is_cut_to_fit_its_answer_is_not_split(fleet, pair):
    await fleet.whole({"prompt": "Hi", "truncate_prompt_tokens": -1})
    await fleet.events({"input": "Hi", "truncation": "auto"}, "/v1/responses")
    assert pair[0].requests == []
    await fleet.whole({"prompt": "Hi", "truncate_prompt_tokens": 5})
    assert len(pair[0].requests) == 1


async def test_the_request_id_and_trace_reach_both_servers(fleet, pair):
    headers = {"X-Request-Id": "mine", "traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    async with fleet.http.post(fleet.router.url + "/v1/completions", json={"prompt": "Hi"}, headers=headers):
        for server in pair:
            assert server.headers[0]["X-Request-Id"] == "mine"
            assert "a" * 32 in server.headers[0]["traceparent"]


async def test_an_adapter_goes_only_to_a_server_that_has_it(fleet, monkeypatch):
    monkeypatch.setattr("pdmesh.mesh.upstream.server.monitor.NAMES_SECONDS", 0)
    without, having = await fleet.add("both"), await fleet.add("both")
    await fleet.whole({"model": "lora", "prompt": "Hi"}, status=404)
    having.adapters.append("lora")
    await until(lambda: len(fleet.router._router.models()) == 2)
    for _ in range(4):
        await fleet.whole({"model": "lora", "prompt": "Hi"})
    assert (len(without.requests), len(having.requests)) == (0, 4)


async def test_one_router_serves_both_kinds_of_node(fleet):
    await fleet.add("both")
    sim = {"model.engine": "sim", "node": {"port": 0, "routers": [fleet.router.address]}}
    async with pdmesh.Node(sim):
        await until(lambda: len(fleet.router._router.models()) == 2)
        assert "news" in await fleet.whole({"prompt": "Hi"})
        assert "news" not in await fleet.whole({"prompt": "Hi", "model": "sim"})


def test_the_node_imports_no_torch():
    code = (
        "pdmesh.Node({'model': {'engine': 'vllm', 'upstream': '127.0.0.1:1'}}); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", f"import sys, pdmesh; {code}"]) == b"False\n"
