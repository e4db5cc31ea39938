"""What users run. By its name this file comes last, which gives `ahead` the most time."""

import contextlib
import json
import multiprocessing

import pytest

from pdmesh.cli import main
from tests.rdma.ahead import PROMPTS
from tests.rdma.fabric import run
from tests.waiting import until

pytestmark = pytest.mark.rdma

BLOCK = 16
BLOCK_BYTES = 2 * 2 * 2 * BLOCK * 16 * 4  # layers, K and V, heads, tokens, dimensions, float32


@contextlib.contextmanager
def bench_transfer(device, *arguments):
    """It is forked, as importing torch takes the guest most of a minute."""
    words = ["bench", "transfer", "--transport=rdma", f"--set=transfer.rdma_device={device}", *arguments]
    process = multiprocessing.get_context("fork").Process(target=main, args=(words,))
    process.start()
    try:
        yield process
    finally:
        process.terminate()
        process.join()


async def test_bench_transfer_measures_rdma_beside_ib_read_bw(capfd):
    with bench_transfer("rxe1", "--listen=127.0.0.1:8100"):
        await until(lambda: run("ss -Hltn sport = :8100"))
        with bench_transfer("rxe0", "--peer=127.0.0.1:8100", "--size-mib=2", "--rounds=1", "--json") as near:
            near.join()
    assert near.exitcode == 0
    result = json.loads(capfd.readouterr().out)
    assert not result["skipped"]
    assert [(row["transport"], row["limit"]) for row in result["rows"]] == [("rdma", "ib_read_bw")]
    assert result["rows"][0]["share_of_limit"] > 0


@pytest.mark.timeout(900)  # run alone, it waits for all of the imports
def test_a_real_model_answers_across_rdma_as_it_does_unsplit(model):
    unsplit, split = model
    answers, status = split()
    for prompt, chunks, expected in zip(PROMPTS, answers, unsplit.result(), strict=True):
        assert [token for chunk in chunks for token in chunk.token_ids] == expected
        handoff = chunks[-1].handoff
        assert (handoff.outcome, handoff.transport) == ("split", "rdma")
        assert handoff.nbytes == -(-len(prompt) // BLOCK) * BLOCK_BYTES
    assert [node["blocks"]["held"] for node in status["nodes"]] == [0, 0]
