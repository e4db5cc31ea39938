"""Real SGLang servers behind sglang-router give an unsplit server's answers, and move only what they must."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tests.sglang.servers import CHUNK, Fleet, assert_same, prompt

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

TOKEN_BYTES = 1024
LONG = 2 * CHUNK + 188


class Split(NamedTuple):
    transport: str
    page: int
    prefill_tp: int = 1
    decode_tp: int = 1
    overlap: bool = True


class Pair:
    def __init__(self, fleet, model, split):
        self.split = split
        flags = ("--page-size", split.page, "--tp-size")
        options = {"overlap": split.overlap, "variables": {"PDMESH_TRANSFER_TRANSPORT": split.transport}}
        self.prefill = fleet.server(model, "prefill", *flags, split.prefill_tp, **options)
        cached = "--disaggregation-decode-enable-radix-cache"
        self.decode = fleet.server(model, "decode", cached, *flags, split.decode_tp, **options)
        self.router = fleet.router(self.prefill, self.decode)

    def moved_tokens(self):
        return self.decode.metric("pdmesh_loaded_bytes_total", transport=self.split.transport) / TOKEN_BYTES

    def ask(self, unsplit, tokens):
        """Check the answer, and return how many tokens' KV moved."""
        before = self.moved_tokens()
        assert_same(self.router.answer(tokens), unsplit(tokens))
        return self.moved_tokens() - before

    def in_pages(self, tokens):
        return -(-tokens // self.split.page) * self.split.page


@pytest.fixture(
    scope="module",
    params=[
        Split("tcp", 1),
        Split("shm", 16, overlap=False),
        Split("tcp", 16, prefill_tp=2, overlap=False),
        Split("shm", 1, prefill_tp=2),
        Split("tcp", 1, decode_tp=2, overlap=False),
        Split("shm", 16, decode_tp=2),
    ],
    ids=lambda split: "{}-page{}-tp{}to{}".format(*split) + "-overlap" * split.overlap,
)
def pair(request, model, unsplit, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("pair")) as fleet:
        pair = Pair(fleet, model, request.param)
        yield pair
        pair.prefill.settle()
        pair.decode.settle()
        assert not pair.decode.metric("pdmesh_failed_loads_total")


def test_prompts_of_one_token_to_three_chunks(pair, unsplit):
    for seed, length in enumerate([1, 16, 17, CHUNK, CHUNK + 1, LONG]):
        assert pair.ask(unsplit, prompt(length, seed)) == pair.in_pages(length)


def test_decode_reads_only_what_its_prefix_cache_lacks(pair, unsplit):
    first = prompt(LONG, seed=10)
    assert pair.ask(unsplit, first) == pair.in_pages(LONG)
    assert pair.ask(unsplit, first) <= pair.split.page  # a full hit
    assert pair.ask(unsplit, first[:400] + prompt(300, seed=11)) == pair.in_pages(300)
    pair.prefill.flush()
    assert pair.ask(unsplit, first[:320] + prompt(40, seed=12)) == pair.in_pages(40)  # a hit at decode alone
    pair.decode.flush()
    assert pair.ask(unsplit, first[:320] + prompt(50, seed=13)) == pair.in_pages(370)  # and at prefill alone


def test_many_at_once(pair, unsplit):
    """Together they need more than decode's pool, so some wait there for room."""
    prompts = [prompt(length, seed) for seed, length in enumerate([LONG, 5, LONG, 300] * 3, start=20)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        for tokens, answer in zip(prompts, threads.map(pair.router.answer, prompts), strict=True):
            assert_same(answer, unsplit(tokens))
