import math

import pytest
import torch
import transformers

from pdmesh.engine.sampler import _weights, sample
from pdmesh.engine.scheduler.sequence import NO_TOKEN, Request
from pdmesh.request import Sampling


def sequence(prompt=(0,), said=(), stop_ids=(), **options):
    (made,) = Request(prompt, Sampling(**options), max_tokens=99, stop_ids=frozenset(stop_ids)).sequences
    made.tokens.extend(said)
    return made


def draw(logits, sequences):
    return [token for token, _ in sample(torch.as_tensor(logits).repeat(len(sequences), 1), sequences)]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("vary", ["seed", "position", "choice"])
def test_draws_follow_the_distribution(vary):
    logits = noise(11)
    sequences = {
        "seed": lambda: [sequence(seed=seed - 2000, temperature=0.7) for seed in range(4000)],
        "position": lambda: [
            sequence(range(1 + at % 200), seed=at // 200, temperature=0.7) for at in range(4000)
        ],
        "choice": lambda: [sequence(seed=seed, n=100, temperature=0.7) for seed in range(40)],
    }[vary]()
    counts = torch.tensor(draw(logits, sequences)).bincount(minlength=11)
    expected = (logits / 0.7).softmax(0) * 4000
    assert ((counts - expected) ** 2 / expected).sum() < 29.6  # chi-squared, 10 degrees, p = 0.001


def test_a_draw_depends_neither_on_its_neighbours_nor_on_rounding():
    logits, kinds = noise(5000), [{}, {"top_p": 0.9}, {"top_k": 50}, {"temperature": 0}, {"min_p": 0.1}]
    sequences = [sequence(seed=seed, **kinds[seed % 5]) for seed in range(100)]
    alone = [draw(logits, [each])[0] for each in sequences]
    assert draw(logits + 1e-5 * noise(2, 5000)[1], sequences[::-1]) == alone[::-1]


@pytest.mark.parametrize("spread", [0.5, 6.0])  # top_p is far beyond the likeliest 1,024 tokens, or within
def test_filters_keep_what_transformers_keeps(spread):
    limits = [
        (0, 0.9, 0.0),
        (40, 1.0, 0.0),
        (40, 0.5, 0.0),
        (-1, 1.0, 0.2),
        (2000, 0.8, 0.05),
        (9999, 1e-6, 0.0),
    ]
    logits = noise(len(limits), 3000) * spread
    options = [Sampling(temperature=0.8, top_k=k, top_p=p, min_p=least) for k, p, least in limits]
    together = _weights(logits - logits.amax(1, keepdim=True), options)
    for row, (k, p, least), each, batched in zip(logits, limits, options, together, strict=True):
        scores = transformers.TopKLogitsWarper(k if k > 0 else 3000)(None, row[None] / 0.8)
        kept = transformers.MinPLogitsWarper(least)(None, transformers.TopPLogitsWarper(p)(None, scores))[0]
        assert torch.equal(batched > 0, kept.isfinite())
        assert torch.equal(_weights(row[None] - row.max(), [each])[0], batched)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 0.5}, [2, -2, 1.5, -2.5, 1]),
        ({"frequency_penalty": 0.5}, [2, -2, 0.5, -2.5, 1]),
        ({"repetition_penalty": 2}, [1, -4, 1, -4, 1]),
        ({"logit_bias": {1: 3, 4: -1}}, [2, 1, 2, -2, 0]),
        ({"min_tokens": 5, "stop_ids": [0]}, [-math.inf, -2, 2, -2, 1]),
        ({"min_tokens": 4, "stop_ids": [0]}, [2, -2, 2, -2, 1]),
    ],
)
def test_penalties_and_biases(options, expected):
    logits = torch.tensor([[2.0, -2, 2, -2, 1]])
    sample(logits, [sequence(prompt=[0, 1], said=[2, 2, 3, 2], temperature=0, **options)])
    assert logits[0].tolist() == expected


def test_logprobs_are_the_models_own_and_always_finite():
    logits = torch.tensor([0.1, 0.6, 0.3, 0.0]).log()
    sequences = [sequence(temperature=0.1, logit_bias={0: 50}, logprobs=count) for count in (2, None, 0, 20)]
    two, none, zero, every = (report for _, report in sample(logits.repeat(4, 1), sequences))
    assert two.logprob == zero.logprob == pytest.approx(math.log(0.1))
    assert two.top == [(1, pytest.approx(math.log(0.6))), (2, pytest.approx(math.log(0.3)))]
    assert (none, zero.top, every.top[3]) == (None, [], (3, -9999))


def test_extreme_options_still_give_the_likeliest_token():
    extremes = [
        {"temperature": 1e-300},
        {"temperature": 1e-5},
        {"top_p": 1e-300},
        {"min_p": 1.0},
        {"top_k": 1},
    ]
    extremes += [{"repetition_penalty": 1e-300, "prompt": [0, 1, 2]}, {"top_k": 1, "seed": -(2**63)}]
    assert draw([-1.0, 3.0, 0.0], [sequence(**each) for each in extremes]) == [1] * len(extremes)


def test_logits_that_allow_no_choice_give_no_token():
    sequences = [sequence(), sequence(top_p=0.5, logprobs=1), sequence(temperature=0)]
    for logits in ([0.0, math.nan, 1.0], [-math.inf] * 3, [0.0, math.inf, 1.0]):
        assert draw(logits, sequences) == [NO_TOKEN] * 3
