"""Ways to start an engine, and to ask one engine or a pair."""

import asyncio
from contextlib import asynccontextmanager

import msgspec

from pdmesh.config import Config
from pdmesh.data.device import synchronize
from pdmesh.engine.engine import Engine
from pdmesh.request import Sampling

BLOCK = 16


def settings(
    model=None, *, blocks=64, sim=None, max_length=None, device="cpu", dtype="auto", cache=None, **scheduler
):
    """The sim engine, or else the named model in float32.

    Prefixes are cached only if `cache` is given, so that an answer and its reference share no KV by chance.
    """
    chosen = {"name": model, "dtype": "float32", "threads": 1} if model else {"engine": "sim", "dtype": dtype}
    sections = {
        "model": {**chosen, "max_length": max_length, "device": device},
        "cache": {
            "blocks": blocks,
            "block_size": BLOCK,
            "prefix_caching": cache is not None,
            **(cache or {}),
        },
        "scheduler": scheduler,
        "sim": sim or {},
    }
    return msgspec.convert(sections, Config)


@asynccontextmanager
async def serving(model=None, **options):
    """A running engine whose blocks all start as NaN, and none of which may be held in the end."""
    engine = await asyncio.to_thread(Engine.load, settings(model, **options))  # as a node does
    for layer in range(engine.pool.layout.layers):
        engine.pool.layer(layer).fill_(float("nan"))
    synchronize(engine.pool.device)
    async with engine:
        yield engine
    stats = engine.stats()
    assert (stats.free + stats.cached, stats.held, stats.running, stats.waiting) == (stats.total, 0, 0, 0)


def greedily(max_tokens, **options):
    return Sampling(max_tokens=max_tokens, temperature=0, **options)


def prompt_of(length, salt=0):
    return [2 + (salt * 31 + position * position * 7 + position) % 250 for position in range(length)]


def ids(tokens):
    return [token.id for token in tokens]


def by_choice(tokens):
    return sorted(tokens, key=lambda token: token.index)


async def answer(engine, prompt, sampling):
    async with engine.submit(prompt, sampling) as job:
        return by_choice([token async for token in job.run()])


async def split_answer(prefill, decode, prompt, sampling, corrupt=None):
    """Each layer of each block is copied at the moment that it is announced, and never again."""
    async with decode.submit(prompt, sampling) as job:
        into = await job.reserve()
        async with prefill.submit(prompt, sampling, prefill_only=True) as source:
            offered = await source.reserve()
            copied = [job.cached] * prefill.pool.layout.layers

            def copy(layers, blocks):
                for layer in range(layers):
                    new = slice(copied[layer], blocks)
                    decode.pool.layer(layer)[into[new]] = prefill.pool.layer(layer)[offered[new]]
                    copied[layer] = max(copied[layer], blocks)

            first = await source.prefill(copy)
        assert copied == [len(into)] * len(copied)
        if corrupt:
            corrupt(into)
        return by_choice(first + [token async for token in job.run(first, loaded=True)])
