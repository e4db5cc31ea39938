"""A stream that is resumed after any token is the undisturbed stream."""

import asyncio

import pytest

import pdmesh
from pdmesh.request import Sent
from pdmesh.text.tokenizer import ByteTokenizer
from tests.mesh.meshes import BLOCK_BYTES, B, chunks_of, computing, node, pair, prompt_of, result_of

EOS = ByteTokenizer.EOS
PROMPT = prompt_of(B + 3)


def sent_of(chunks, n=1):
    choices = [[chunk for chunk in chunks if chunk.index == index] for index in range(n)]
    return tuple(
        Sent([chunk.token_ids[0] for chunk in choice], bool(choice and choice[-1].finish_reason))
        for choice in choices
    )


async def check_cuts(daemon, options, cuts, **fields):
    whole = await chunks_of(daemon, PROMPT, options)
    for cut in cuts(len(whole)):
        sent = sent_of(whole[:cut], options.get("n", 1))
        rest = await chunks_of(daemon, PROMPT, options, sent=sent, **fields)
        assert result_of(whole[:cut] + rest) == result_of(whole), cut
        assert rest[-1].handoff.outcome == ("split" if fields else "local")
    return result_of(whole)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"presence_penalty": 2, "frequency_penalty": 1, "repetition_penalty": 3, "logprobs": 2},
        {"min_tokens": 20, "logit_bias": {EOS: 100}},
        {"logit_bias": dict.fromkeys("é€".encode(), 100)},
        {"n": 4, "max_tokens": 10, "stop": list("bcdfa")},
    ],
    ids=["greedy", "penalties", "min_tokens", "characters", "choices"],
)
async def test_each_option_goes_on_where_it_was(options):
    options = {"temperature": 1, "seed": 7, "max_tokens": 2 * B + 2} | options
    async with pair() as mesh:
        for fields in ({}, {"prefill": mesh.prefill.address}):
            await check_cuts(
                mesh.decode, options, lambda end: {*range(3), *range(3, end, 5), end - 1}, **fields
            )


async def test_a_stop_string_spans_the_cut():
    async with node("both") as daemon:
        text = result_of(await chunks_of(daemon, PROMPT, {"max_tokens": 12})).text
        for stop, left in ((text[4:9], text[:4]), (text[4:9] + "!", text)):
            assert (await check_cuts(daemon, {"max_tokens": 12, "stop": stop}, range)).text == left


async def test_the_prefill_node_computes_the_prompt_again():
    async with pair() as mesh:
        prompt, options = prompt_of(8 * B), {"max_tokens": 8}
        whole = await chunks_of(mesh.decode, prompt, options)
        with computing(mesh.decode) as counts:
            fields = {"sent": sent_of(whole[:5]), "prefill": mesh.prefill.address}
            rest = await chunks_of(mesh.decode, prompt, options, **fields)
        assert (counts, rest[-1].handoff.nbytes) == ([5, 1, 1], 8 * BLOCK_BYTES)


@pytest.mark.parametrize("caching", [True, False])
async def test_long_resumed_answers_share_a_small_pool(caching):
    options = {"temperature": 1, "seed": 2, "n": 2, "max_tokens": 4 * B}
    async with pair(decode={"cache.blocks": 7, "cache.prefix_caching": caching}) as mesh:
        whole = await chunks_of(mesh.prefill, PROMPT, options)
        cuts, prefills = range(1, len(whole), 21), (None, mesh.prefill.address)
        for prefill in prefills:
            rests = await asyncio.gather(
                *(
                    chunks_of(mesh.decode, PROMPT, options, sent=sent_of(whole[:cut], 2), prefill=prefill)
                    for cut in cuts
                )
            )
            for cut, rest in zip(cuts, rests, strict=True):
                assert result_of(whole[:cut] + rest) == result_of(whole)


async def test_what_cannot_have_been_sent_is_refused():
    async with node("both") as daemon:
        for sent, complaint in [
            ([Sent([97])], "sent has 1 choices, but n is 2"),
            ([Sent([97], True)] * 2, "nothing to resume"),
            ([Sent([], True), Sent([])], r"sent\[0\] is finished, but has no token"),
            ([Sent([]), Sent([999])], r"token id 999 in sent\[1\]"),
            ([Sent([97] * 4), Sent([])], "has 4 tokens of at most 4"),
            ([Sent([EOS, 97]), Sent([])], "has a token that ends a choice"),
            ([Sent(list(b"xyz")), Sent([])], "has a stop string"),
        ]:
            with pytest.raises(pdmesh.InvalidRequest, match=complaint):
                await chunks_of(daemon, PROMPT, {"n": 2, "max_tokens": 4, "stop": "xy"}, sent=tuple(sent))
