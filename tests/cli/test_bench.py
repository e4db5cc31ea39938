import json
import signal

import pytest

import pdmesh
from tests.launch.processes import command, finished, says

SMALL = ("--size-mib", 2, "--rounds", 1, "--json")


@pytest.mark.system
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
