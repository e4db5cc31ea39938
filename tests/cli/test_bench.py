import asyncio
import json
import signal

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import pdmesh
from pdmesh.bench.driver import Record, TimedRequest, driver
from pdmesh.bench.link import workload
from pdmesh.bench.report import LoadTally, Slo, Spread
from tests.launch.processes import command, finished, says

SMALL = ("--size-mib", 2, "--rounds", 1, "--json")


def test_the_check_of_a_transfer_sees_one_wrong_bit_and_a_wrong_block():
    pool = pdmesh.KVPool(workload.layout_of(4096, layers=2), 8)
    workload.fill(pool)
    (request,) = workload.draw(8, 8, seed=0)
    in_place = request._replace(into=request.blocks)
    workload.check(pool, in_place)
    with pytest.raises(pdmesh.TransferError):
        workload.check(pool, request)
    pool.layer(1).flatten()[-1] += 1
    with pytest.raises(pdmesh.TransferError, match="layer 1"):
        workload.check(pool, in_place)


async def test_bench_transfer_measures_a_far_end_that_an_operator_started():
    async with command("bench", "transfer", "--listen", "[::1]:0", "--transport", "tcp") as far:
        address = (await says(far, r"--peer (\S+)"))[1]
        status, out, _ = await finished("bench", "transfer", "--peer", address, *SMALL)
        far.send_signal(signal.SIGTERM)
        assert await far.wait() == 0
    result = json.loads(out)
    assert (status, result["nbytes"]) == (0, 2 << 20)
    assert [row["transport"] for row in result["rows"]] == ["tcp"]
    assert "shm" in result["skipped"]


@pytest.mark.system
async def test_bench_transfer_runs_each_transport_beside_its_limit():
    _, out, _ = await finished("bench", "transfer", *SMALL)
    shares = {row["limit"]: row["share_of_limit"] for row in json.loads(out)["rows"]}
    assert shares["memcpy"] > 0
    assert shares["iperf3 -Z"] > 0


@pytest.mark.parametrize("route", [(), ("--chat",)])
async def test_bench_serve_drives_a_mesh(route):
    async with pdmesh.loopback(engine="sim") as mesh:
        load = ("--requests", 6, "--rate", 1000, "--prompt-tokens", 20, "--output-tokens", 5, *route)
        status, out, _ = await finished("bench", "serve", "--url", mesh.url, "--json", *load)
    result = json.loads(out)
    assert (status, result["failed"], result["output_tokens"]) == (0, 0, 30)
    assert result["prompt_tokens"] >= 120
    assert result["ttft_ms"]["p50"] > 0


async def test_bench_serve_says_why_requests_failed():
    async with pdmesh.loopback(engine="sim", settings={"model.max_length": 64}) as mesh:
        status, out, err = await finished("bench", "serve", "--url", mesh.url, "--requests", 2)
    assert status == 1
    assert "2 failed with HTTP 400" in out
    assert "2 of 2 requests failed" in err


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
    async with TestServer(app) as server, driver(str(server.make_url("/v1/")), model="m") as endpoint:
        records = []
        await asyncio.wait_for(endpoint.drive([TimedRequest(0, "Hello", 2)], records.append), 60)
    (record,) = records
    assert len(record.arrivals) == tokens
    assert error in record.error if error else record.error is None


def test_goodput_counts_only_requests_that_meet_both_bounds():
    records = [
        Record(0, [1, 1.25, 1.5], output_tokens=3),
        Record(0, [3, 3.25], output_tokens=2),
        Record(0, [1, 1.25, 3.25], output_tokens=3),
        Record(0, [0.5], error="HTTP 429"),
    ]
    tally = LoadTally(Slo(ttft_ms=2000, gap_ms=500))
    for record in records:
        tally.add(record)
    result = tally.report(seconds=4)
    assert (result.failed, result.met_slo, result.goodput_per_second) == (1, 1, 0.25)
    assert (result.ttft_ms, result.gap_ms) == (Spread(1000, 3000, 3000), Spread(250, 2000, 2000))
    assert result.output_tokens_per_second == 2
