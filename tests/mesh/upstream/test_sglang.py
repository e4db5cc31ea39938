"""What differs beside SGLang, whose decode server cannot compute a prompt."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from pdmesh.mesh.upstream.server.sglang import SglangDialect, _ServerArguments
from tests.mesh.upstream.conftest import CHAT, chat, text_of
from tests.mesh.upstream.stand_in import ANSWER
from tests.waiting import until

BODY = {"prompt": "Hi", "max_tokens": 99}


@pytest.fixture
async def pair(fleet):
    return await fleet.add_sglang("prefill"), await fleet.add_sglang("decode")


async def test_the_legs_meet_in_a_room_of_the_nodes_choice(fleet, pair):
    events = await fleet.events(chat(bootstrap_room=7), CHAT)
    assert (text_of(events), events[-1]["handoff"]["transport"]) == (ANSWER, "mooncake")
    prefill, decode = (server.requests[0] for server in pair)
    assert prefill["bootstrap_room"] == decode["bootstrap_room"] != 7
    assert (decode["bootstrap_host"], decode["bootstrap_port"]) == ("127.0.0.1", pair[0].port)
    assert "return_token_ids" not in decode  # which it refuses in a chat's stream
    assert fleet.router._router.models()[0].max_length == 2000  # its pool is shorter than the model


async def test_decode_never_computes_what_prefill_did_not(fleet, pair):
    pair[0].status = 400
    assert (await fleet.whole(BODY, status=400))["error"]["message"] == "as told"
    pair[0].status = 500
    assert (
        "needs a prefill node" in (await fleet.whole(BODY, status=503, at=pair[1].node))["error"]["message"]
    )
    assert all("bootstrap_room" in body for body in pair[1].requests)


@pytest.mark.parametrize(
    ("options", "status", "error"),
    [
        ({}, 200, None),
        ({}, 400, "refused to go on"),
        ({"repetition_penalty": 1.5}, 200, "could go on with this answer"),
    ],
)
async def test_a_completion_moves_or_ends_with_an_error(fleet, pair, options, status, error):
    prefill, first = pair
    first.stop_at, events = 4, []
    streaming = asyncio.create_task(fleet.events(BODY | options, into=events))
    await until(lambda: len(events) == 4)
    await fleet.add_sglang("decode")
    prefill.status = status
    await first.kill()
    await streaming
    assert text_of(events) == ("Once" if error else ANSWER)
    assert not error or error in events[-1]["error"]["message"]


async def test_messages_go_to_a_node_that_does_not_split(fleet, pair):
    whole = await fleet.add_sglang("both")
    whole.status = pair[1].status = 418
    whole.open = 50  # so that load alone would choose the other
    members = fleet.router._router._registry
    await until(lambda: any(each.heartbeat.report.load.running == 50 for each in members))
    await fleet.whole(chat(), "/v1/messages", 418)
    assert len(whole.requests) == 1


@pytest.mark.parametrize(
    ("endpoint", "expected"),
    [("ipc:///a", ["ipc:///a", "ipc:///a_dp1"]), ("tcp://*:7", ["tcp://127.0.0.1:7", "tcp://127.0.0.1:8"])],
)
@pytest.mark.parametrize("size", ["dp_size", "attn_dp_size"])
def test_each_rank_has_its_own_events(endpoint, expected, size):
    events = json.dumps({"publisher": "zmq", "endpoint": endpoint})
    given = _ServerArguments("1.0.1", "model", 100, 1, "null", "", 0, kv_events_config=events, **{size: 2})
    sources = SglangDialect(SimpleNamespace(host="127.0.0.1"))._event_sources(given)
    assert [each.endpoint for each in sources] == expected
