"""For each kind of cache, a real prefill and a real decode behind vllm-router, with vLLM's hybrid manager on.

A kind's servers start once, and its last test kills the prefill, so the tests run in order, in one process.
"""

import contextlib
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.vllm.clients import (
    abort_in_mid_load,
    check_at_rest,
    description,
    ending,
    in_a_room,
    one_token,
    question,
    rising,
    seeds,
    stopped,
    transferring,
)
from tests.vllm.kinds import KINDS, WINDOW, bytes_needed, save
from tests.vllm.servers import Router, Server, pdmesh_config, until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]

LENGTH = 5 * WINDOW + 10  # over three of the largest blocks
ROUNDING = 2e-4  # of a log-probability. Two orders of float32 sums differ by about 1e-5.


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    from tests.models import reference_model

    kind, folder = KINDS[request.param], tmp_path_factory.mktemp(request.param)
    model = save(kind, folder / "model")
    with contextlib.ExitStack() as stack:

        def server(name, *flags):
            flags += ("--dtype", "float32", "--kv-cache-memory-bytes", 16 << 20)
            flags += ("--max-num-batched-tokens", 128, "--async-scheduling")
            flags += ("--no-disable-hybrid-kv-cache-manager",)
            config = pdmesh_config(lease_seconds=600, silence_seconds=120)
            forking = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # which halves the time to start
            return stack.enter_context(Server(model, config, folder / name, *flags, environment=forking))

        prefill, decode = server("prefill", "--pipeline-parallel-size", kind.stages), server("decode")
        router = Router(prefill.wait_until_up(), decode.wait_until_up(), folder / "router")
        stack.enter_context(router).wait_until_up()
        yield SimpleNamespace(
            block=kind.block,
            stages=kind.stages,
            reference=reference_model(model),
            prefill=prefill,
            decode=decode,
            router=router,
        )


@pytest.fixture(autouse=True)
def no_block_stays_held(pair):
    yield
    check_at_rest(pair.prefill, pair.decode)


def scored(program, body, **fields):
    """An answer's tokens, and their log-probabilities, which show a fault too small to change a token."""
    (choice,) = program.post({**body, "logprobs": 1, **fields})["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def unsplit(pair, body):
    """What an answer must equal. A salt of its own keeps this run out of the prefix cache."""
    tokens, logprobs = scored(pair.decode, body, cache_salt=f"unsplit-{next(seeds)}")
    return tokens, pytest.approx(logprobs, abs=ROUNDING)


def beginning(body, length):
    return {**body, "prompt": body["prompt"][:length]}


def branching(body, length):
    """A prompt as long as this one, which shares only `length` tokens with it."""
    return {**body, "prompt": body["prompt"][:length] + question(len(body["prompt"]) - length)["prompt"]}


@contextlib.contextmanager
def handing_over(pair, *lengths, cached=0):
    """Decode loads what it lacks of these prompts, up to their last tokens, in just the bytes needed."""
    needed = sum(bytes_needed(pair.reference.config, pair.block, length, cached) for length in lengths)
    with (
        transferring(pair.decode, sum(length - 1 - cached for length in lengths)),
        rising(pair.decode, needed, "pdmesh_loaded_bytes_total"),
        rising(pair.decode, 0, "pdmesh_failed_loads_total"),
        ending(pair.prefill, "released", pair.stages * len(lengths)),
    ):
        yield


def check_split(pair, body, cached=0):
    with handing_over(pair, len(body["prompt"]), cached=cached):
        split = scored(pair.router, body)
    assert split == unsplit(pair, body)


def test_an_unsplit_answer_is_that_of_transformers(pair):
    from tests.models import greedy

    body = question(LENGTH)
    expected = greedy(pair.reference, body["prompt"], body["max_tokens"], eos_token_id=None)
    for server in (pair.prefill, pair.decode):
        assert scored(server, body)[0] == expected


def test_an_answer_depends_on_every_block_of_its_prompt(pair):
    """Or else the other tests could pass with a block lost."""
    body = question(LENGTH)
    expected, _ = scored(pair.decode, body)
    for start in range(0, LENGTH - pair.block, pair.block):
        prompt = list(body["prompt"])
        prompt[start : start + pair.block] = question(pair.block)["prompt"]
        assert scored(pair.decode, {**body, "prompt": prompt})[0] != expected


def test_cold(pair):
    check_split(pair, question(LENGTH, max_tokens=pair.block + 5))


@pytest.mark.parametrize("blocks", [1, 3])
def test_partly_cached_at_decode(pair, blocks):
    body, cached = question(3 * pair.block + 10), blocks * pair.block
    scored(pair.decode, beginning(body, cached + 5))
    check_split(pair, body, cached)


def test_a_prompt_that_branches_from_a_cached_one(pair):
    """vLLM has kept no state or window at the branch. Only without a window does it use the other blocks."""
    body, windowed = question(LENGTH), getattr(pair.reference.config, "sliding_window", None)
    scored(pair.decode, branching(body, pair.block + 5))
    check_split(pair, body, cached=0 if windowed else pair.block)


def test_partly_cached_at_prefill(pair):
    body, cached = question(LENGTH), 2 * pair.block
    scored(pair.prefill, beginning(body, cached + 5))
    with rising(pair.prefill, cached, "prompt_tokens_by_source_total", source="local_cache_hit"):
        check_split(pair, body)


def test_a_full_hit_moves_nothing(pair):
    body = question(2 * pair.block + 1)
    scored(pair.decode, body)
    with rising(pair.decode, 0, "pdmesh_loaded_bytes_total"), ending(pair.prefill, "released", pair.stages):
        assert scored(pair.router, body) == unsplit(pair, body)


@pytest.mark.parametrize("beyond", [-1, 0, 1, 2])
@pytest.mark.parametrize("blocks", [1, 3])
def test_at_a_block_boundary(pair, blocks, beyond):
    check_split(pair, question(blocks * pair.block + beyond))


@pytest.mark.parametrize("beyond", [-1, 0, 1])
def test_where_a_window_would_begin_at_a_block_boundary(pair, beyond):
    check_split(pair, question(2 * pair.block + WINDOW + beyond))


def test_the_shortest_prompts(pair):
    check_split(pair, question(2))
    body = question(1)
    with transferring(pair.decode, 0):
        assert scored(pair.router, body) == unsplit(pair, body)


@pytest.mark.parametrize("beyond", [0, 1, 10])
def test_a_hand_over_leaves_both_prefix_caches_right(pair, beyond):
    """Decode must not cache a block that it never loaded, nor either of them a state under another length."""
    longer = question(4 * pair.block + 5, max_tokens=3)
    check_split(pair, beginning(longer, 3 * pair.block + beyond))
    for blocks in (4, 3, 2, 1):
        body = beginning(longer, blocks * pair.block + 5)
        expected = unsplit(pair, body)
        assert scored(pair.decode, body) == expected
        assert scored(pair.prefill, body) == expected


def test_many_at_once(pair):
    lengths = range(20, 260, 20)
    bodies = [question(length) for length in lengths]
    with ThreadPoolExecutor(len(bodies)) as pool:
        with handing_over(pair, *lengths):
            split = list(pool.map(lambda body: scored(pair.router, body), bodies))
        assert split == list(pool.map(lambda body: unsplit(pair, body), bodies))


def test_both_legs_at_once(pair):
    assert description(pair.prefill)["kv"] == description(pair.decode)["kv"]
    body = question(2 * LENGTH)
    with handing_over(pair, 2 * LENGTH), in_a_room(pair.prefill, body) as leg:
        split = scored(pair.decode, leg)
    assert split == unsplit(pair, body)


def test_prefill_borrows_a_prefix(pair):
    body, lent = question(2 * LENGTH), 2 * pair.block
    prefix = one_token(pair.decode, [*body["prompt"][:lent], 5], do_remote_decode=True, pdmesh_prefix=True)
    with transferring(pair.prefill, lent), in_a_room(pair.prefill, body, prefix) as leg:
        split = scored(pair.decode, leg)
    assert split == unsplit(pair, body)


def test_an_abort_in_mid_answer(pair):
    endless = question(LENGTH, model="model", temperature=0, max_tokens=800, stream=True)
    with handing_over(pair, LENGTH), pair.router.open("/v1/completions", endless) as reply:
        assert reply.readline().startswith(b"data: {")
    check_split(pair, question(LENGTH))


def test_an_abort_in_mid_load(pair):
    body = question(LENGTH)
    with ending(pair.prefill, "released", pair.stages):
        abort_in_mid_load(pair.prefill, pair.decode, body)
    check_split(pair, body)


@pytest.mark.parametrize("cached", [None, beginning, branching])
def test_a_failed_load(pair, cached):
    """A rejection ends the lease, and the same ticket then comes again."""
    body = question(LENGTH)
    if cached:
        scored(pair.decode, cached(body, pair.block + 5))
    params = pair.prefill.prefill(body)
    with ending(pair.prefill, "released", pair.stages), pytest.raises(urllib.error.HTTPError):
        scored(pair.decode, body, kv_transfer_params=params, max_tokens=100_000)
    with rising(pair.decode, 1, "pdmesh_failed_loads_total", error="LeaseLost"):
        recomputed = scored(pair.decode, body, kv_transfer_params=params)
    assert recomputed == unsplit(pair, body)
    assert scored(pair.decode, body) == unsplit(pair, body)  # from what that left in the prefix cache


def test_a_prefill_killed_between_the_legs(pair):
    def first_legs():
        return pair.prefill.log.read_text().count('"POST /v1/completions HTTP/1.1" 200')

    body, before = question(LENGTH), first_legs()
    with rising(pair.decode, 1, "pdmesh_failed_loads_total"), ThreadPoolExecutor(1) as pool:
        with stopped(pair.decode):
            split = pool.submit(scored, pair.router, body)
            until(lambda: first_legs() > before and pair.prefill.metrics()("pdmesh_leases"), "the first leg")
            pair.prefill.kill()
        assert split.result() == unsplit(pair, body)
