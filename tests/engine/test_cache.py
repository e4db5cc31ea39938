"""The prefix cache of a running engine, with real tiers."""

import asyncio
import itertools
import threading

import pytest

from pdmesh.cache.events import POOL, Stored
from pdmesh.cache.tiers.device import CopyChannel, PoolLoad
from pdmesh.cache.tiers.disk import DiskTier
from pdmesh.data.device import synchronize
from pdmesh.engine.engine import Engine
from pdmesh.errors import ConfigError, Unavailable
from pdmesh.request import Sampling
from tests.engine.harness import BLOCK, answer, greedily, prompt_of, serving, settings, split_answer
from tests.waiting import until

HOST = {"host_blocks": 64}
PROMPT = prompt_of(3 * BLOCK + 5)
SAMPLING = greedily(6, ignore_eos=True)


async def reuse(engine, prompt=PROMPT, sampling=SAMPLING):
    """The answer, and how much of its prompt was cached."""
    async with engine.submit(prompt, sampling) as job:
        return [token async for token in job.run()], job.cached_tokens


async def empty_pool(engine):
    """Evict every block, and wipe what it held."""
    everything = [1] * (engine.stats().total * BLOCK)
    async with engine.submit(everything, greedily(1, cache_salt="unused"), prefill_only=True) as job:
        await job.reserve()
        for layer in range(engine.pool.layout.layers):
            engine.pool.layer(layer).fill_(float("nan"))
        synchronize(engine.pool.device)


def before_loading(monkeypatch, layer, action):
    """Call `action` on the tiers' thread, before it copies the group of layers that has this one."""
    load = CopyChannel.load

    def hooked(self, layers, blocks, slots):
        if layer in layers:
            action()
        load(self, layers, blocks, slots)

    monkeypatch.setattr(CopyChannel, "load", hooked)


async def test_warm_answers_equal_cold_ones_at_every_boundary(model):
    lengths = [1, *(k * BLOCK + offset for k in (1, 2) for offset in (-1, 0, 1))]
    salts = map(str, itertools.count())
    async with serving(model) as cold, serving(model, cache={}) as source, serving(model, cache={}) as target:
        for length, max_tokens in zip(lengths, itertools.cycle([2, BLOCK + 1, 1])):
            prompt = prompt_of(length)
            expected = await answer(cold, prompt, greedily(max_tokens, ignore_eos=True))
            for known in itertools.product({0, min(length, BLOCK), length}, repeat=2):
                salt = next(salts)
                for engine, count in zip((source, target), known, strict=True):
                    if count:
                        await answer(engine, prompt[:count], greedily(1, cache_salt=salt))
                sampling = greedily(max_tokens, ignore_eos=True, cache_salt=salt)
                assert await split_answer(source, target, prompt, sampling) == expected
            for engine in (source, target):
                assert await reuse(engine, prompt, sampling) == (expected, (length - 1) // BLOCK * BLOCK)


async def test_only_the_same_salt_model_and_dtype_share_a_disk(tmp_path):
    async def cached(salt, **options):
        async with serving(cache={"disk_path": str(tmp_path)}, **options) as engine:
            return [(await reuse(engine, PROMPT, greedily(1, cache_salt=each)))[1] for each in salt]

    assert await cached(["a", "b", None, "a"]) == [0, 0, 0, 3 * BLOCK]
    assert await cached(["a"], sim={"kv_heads": 4, "head_dim": 8}) == [0]  # blocks of the same size
    assert await cached(["a"], dtype="float16") == [0]
    assert await cached(["c", "a", None]) == [0, 3 * BLOCK, 3 * BLOCK]


async def test_with_prefix_caching_off_nothing_is_kept():
    async with serving(cache={"prefix_caching": False, **HOST}) as engine:
        assert [(await reuse(engine))[1] for _ in range(2)] == [0, 0]
        with engine.lend(engine.hashes_of(PROMPT)) as blocks:
            assert (blocks, engine.stats().cached, engine.tier_stats()) == ([], 0, {})


async def test_a_lent_prefix_outlasts_pressure_and_fills_another_engine():
    async with serving(cache={}, blocks=8) as owner, serving(cache={}) as reader:
        expected, _ = await reuse(owner)
        await reuse(reader, PROMPT[:BLOCK], greedily(1))
        with (
            owner.lend(owner.hashes_of(PROMPT)) as lent,
            owner.lend(owner.hashes_of(PROMPT, "other")) as salted,
        ):
            assert (len(lent), salted, owner.stats().held) == (3, [], 3)
            await reuse(owner, prompt_of(4 * BLOCK, 1))
            async with reader.submit(PROMPT, SAMPLING) as job:
                blocks = await job.reserve()
                assert job.cached == 1
                for layer in range(owner.pool.layout.layers):
                    reader.pool.layer(layer)[blocks[1:3]] = owner.pool.layer(layer)[lent[1:]]
                job.fill(3)
                assert (job.cached, job.cached_tokens) == (3, 3 * BLOCK)
                assert [token async for token in job.run()] == expected


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_an_answer_from_a_tier_is_the_same_alone_and_split(model, tier, tmp_path):
    cache = HOST if tier == "host" else {"disk_path": str(tmp_path)}
    async with serving(model, cache=cache, blocks=8) as engine, serving(model) as other:
        expected, _ = await reuse(engine)
        await until(lambda: engine.tier_stats()[tier].blocks == 3)
        await empty_pool(engine)
        assert await reuse(engine) == (expected, 3 * BLOCK)
        for pair in ((engine, other), (other, engine)):
            await empty_pool(engine)
            assert await split_answer(*pair, PROMPT, SAMPLING) == expected
        assert engine.tier_stats()[tier].hits == 9
        await until(lambda: not engine.stats().held)


async def test_the_first_layer_is_computed_while_the_last_is_still_being_loaded(model, monkeypatch):
    announced, overlapped = threading.Event(), []
    async with serving(model, cache=HOST, blocks=8) as engine:
        expected, _ = await reuse(engine)
        await empty_pool(engine)
        last = engine.pool.layout.layers - 1
        before_loading(monkeypatch, last, lambda: overlapped.append(announced.wait(10)))
        async with engine.submit(PROMPT, SAMPLING, prefill_only=True) as job:
            await job.reserve()
            with engine.lend(engine.hashes_of(PROMPT)) as early:
                assert (job.cached, early) == (3, [])
            assert await job.prefill(lambda layers, blocks: announced.set()) == expected[:1]
    assert overlapped == [True]


async def test_a_layer_is_not_read_before_it_has_arrived(model, monkeypatch):
    awaited, wait = threading.Event(), PoolLoad.wait
    sampling = greedily(1, logprobs=0)  # wrong KV can give the right token by chance
    async with serving(model, cache=HOST, blocks=8) as engine:
        (expected,), _ = await reuse(engine, PROMPT, sampling)
        await empty_pool(engine)
        last = engine.pool.layout.layers - 1
        before_loading(monkeypatch, last, lambda: awaited.wait(5))  # only a pass that waits for it gets it

        def watched(load, layer):
            if layer == last:
                awaited.set()
            wait(load, layer)

        monkeypatch.setattr(PoolLoad, "wait", watched)
        (token,), cached = await reuse(engine, PROMPT, sampling)
        assert (token.logprobs.logprob, cached) == (
            pytest.approx(expected.logprobs.logprob, abs=1e-4),
            3 * BLOCK,
        )


@pytest.mark.parametrize("role", ["both", "prefill", "decode"])
async def test_a_copy_that_fails_halfway_is_recomputed(model, role, monkeypatch):
    async with serving(model, cache=HOST, blocks=8) as engine, serving(model) as other:
        expected, _ = await reuse(engine)
        await empty_pool(engine)
        stepping = threading.Event()
        forward = engine.runner.forward
        monkeypatch.setattr(engine.runner, "forward", lambda *args: stepping.set() or forward(*args))

        def fail():
            assert role == "decode" or stepping.wait(10)
            raise RuntimeError("injected")

        before_loading(monkeypatch, 1, fail)
        if role == "both":
            assert await reuse(engine) == (expected, 0)
        else:
            pair = (engine, other) if role == "prefill" else (other, engine)
            assert await split_answer(*pair, PROMPT, SAMPLING) == expected
        assert await reuse(engine) == (expected, 3 * BLOCK)


async def test_leaving_a_job_waits_for_the_load_that_writes_its_blocks(monkeypatch):
    reached, opened = threading.Event(), threading.Event()
    async with serving(cache=HOST, blocks=8) as engine:
        await reuse(engine)
        await empty_pool(engine)
        before_loading(monkeypatch, 0, lambda: reached.set() or opened.wait(10))

        async def reserve():
            async with engine.submit(PROMPT, SAMPLING) as job:
                await job.reserve()

        task = asyncio.create_task(reserve())
        await until(reached.is_set)
        for _ in range(20):
            task.cancel()
            await asyncio.sleep(0)
        during = task.done(), engine.stats().held
        opened.set()
        await asyncio.wait([task])
        assert during == (False, 4)


async def test_a_hung_disk_costs_only_the_time_out(tmp_path, monkeypatch):
    opened = threading.Event()

    def hang(self, hashes):
        opened.wait(30)
        yield from ()

    monkeypatch.setattr(DiskTier, "read", hang)
    async with serving(cache={"disk_path": str(tmp_path), "prefetch_seconds": 0.05, **HOST}) as engine:
        await reuse(engine, PROMPT[: 2 * BLOCK], greedily(1))
        await empty_pool(engine)
        tokens, cached = await reuse(engine)
        opened.set()
    async with serving() as cold:
        assert (tokens, cached) == (await answer(cold, PROMPT, SAMPLING), 2 * BLOCK)


async def test_a_crowd_in_a_tight_pool_answers_as_if_alone_and_its_events_add_up(model, monkeypatch):
    monkeypatch.setattr("pdmesh.engine.scheduler.admission.LOOKAHEAD", 0)
    asked = [
        (
            prompt_of(2 * BLOCK, each % 3) + prompt_of(each % 19, each),
            Sampling(max_tokens=20, seed=each, n=1 + each % 2, ignore_eos=True),
        )
        for each in range(12)
    ]
    events, heard = [], {POOL: set(), "host": set()}
    async with serving(model) as cold, serving(model, cache={"host_blocks": 8}, blocks=7) as engine:
        engine.on_cache_event = events.extend
        alone = await asyncio.gather(*(answer(cold, *each) for each in asked))
        assert await asyncio.gather(*(answer(engine, *each) for each in asked)) == alone
        await until(lambda: not engine.stats().held)
        for event in events:
            change = set.update if isinstance(event, Stored) else set.difference_update
            change(heard[event.medium], event.hashes)
        assert heard == {medium: set(hashes) for medium, hashes in engine.cached_hashes().items()}
        assert len(heard[POOL]) == engine.stats().cached > 0


async def test_a_tier_that_cannot_be_opened_stops_the_engine(tmp_path):
    (tmp_path / "file").touch()
    engine = Engine.load(settings(cache={"disk_path": str(tmp_path / "file")}))
    with pytest.raises(ConfigError, match="disk_path"):
        await engine.__aenter__()
    with pytest.raises(Unavailable, match="not running"):
        engine.submit(PROMPT, SAMPLING)
