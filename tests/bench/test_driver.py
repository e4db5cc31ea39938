"""The load driver."""

import asyncio
import json
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from pdmesh.bench.driver import TimedRequest, driver
from tests.bench.endpoints import endpoint

ROLE, WORD = {"delta": {"role": "assistant", "content": ""}}, {"delta": {"content": "a"}}


STOP = {"delta": {}, "finish_reason": "stop"}


@pytest.mark.parametrize(
    ("events", "tokens", "error"),
    [
        ([{"choices": [choice]} for choice in (ROLE, WORD, WORD, STOP)], 2, None),
        ([{"choices": [WORD]}], 1, "without a finish_reason"),
        ([{"choices": [WORD]}, {"error": {"message": "lost"}}], 1, "lost"),
        ([{"choices": 1}], 0, "Expected `array"),
    ],
)
async def test_the_driver_counts_only_output_and_no_broken_stream_as_a_success(events, tokens, error):
    async def answer(request):
        lines = [": a comment", *(f"data: {json.dumps(event)}" for event in events), "data: [DONE]"]
        return web.Response(text="\r\n\r\n".join(lines))

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    async with TestServer(app) as server, driver(str(server.make_url("/v1/")), model="m") as client:
        records = []
        await asyncio.wait_for(client.drive([TimedRequest(0, "Hello", 2)], records.append), 60)
    (record,) = records
    assert len(record.arrivals) == tokens
    assert error in record.error if error else record.error is None


async def test_no_request_leaves_before_its_time():
    async with endpoint() as (url, bodies), driver(url) as client:
        began = time.perf_counter()
        requests = (TimedRequest(at, [1], tokens) for tokens, at in enumerate((0, 0.1, 0.3), 1))
        await client.drive(requests, lambda _: None)
    waited = {body["max_tokens"]: body["at"] - began for body in bodies}
    assert waited[2] >= 0.099
    assert waited[3] >= 0.299
