"""Random models between random engines, through real connectors. A seed draws one case."""

import asyncio
import contextlib
import itertools
import random

import pytest

from pdmesh import KVLayout, LeaseLost
from tests.connector.engines import (
    BLOCKS,
    compute,
    engine,
    has_loaded,
    keys_of,
    manifests_of,
    offer_all,
    own,
    wrote_only,
)

QUICK = 24


def draw_groups(dice):
    names = [""] if dice.random() < 0.2 else ["full", "window", "state"][: dice.randint(1, 3)]
    return {
        name: KVLayout(
            layers=dice.randint(1, 4),
            kv_heads=dice.choice([1, 6]),
            head_dim=8,
            v_head_dim=dice.choice([8, 4]),
            block_size=dice.choice([2, 4]),
            sharing=dice.choice(["heads", "heads", "replicated", "opaque"]),
        )
        for name in names
    }


def draw_stages(dice, groups):
    """Cut a model whose groups' layers are interleaved, so stages are uneven, and some lack a group."""
    model = [name for name, layout in groups.items() for _ in range(layout.layers)]
    dice.shuffle(model)
    cuts = sorted(dice.sample(range(1, len(model)), min(dice.randint(0, 2), len(model) - 1)))
    return [
        {
            name: range(model[:start].count(name), model[:stop].count(name))
            for name in dict.fromkeys(model[start:stop])
        }
        for start, stop in itertools.pairwise([0, *cuts, len(model)])
    ]


def draw_options(dice):
    """A staging pool of 0.001 MiB holds a block or two."""
    staging = {"force_staging": True, "staging_mib": dice.choice([0.001, 0.01, 1])}
    return {"lease_seconds": 600} | (staging if dice.random() < 0.4 else {})


async def prefill(dice, owner, lease, blocks, named, attachment):
    """Name, compute and mark the blocks in random steps. Until it is marked, a page holds zeros."""
    marked = dict.fromkeys(blocks, 0)
    while unfinished := [name for name in blocks if marked[name] < len(blocks[name])]:
        name = dice.choice(unfinished)
        marked[name] = stop = dice.randint(marked[name] + 1, len(blocks[name]))
        if stop > named[name]:
            lease.extend({name: blocks[name][named[name] : stop]})
            named[name] = stop
        layers = owner.pools[name].layout.layers
        for written in sorted({dice.randint(1, layers), layers}):
            compute(owner, name, blocks[name][:stop], written)
            lease.mark_ready(written, stop, group=name)
            await asyncio.sleep(dice.choice([0, 0.001]))
    if lease.manifest.growing:
        if attachment is not None:
            lease.attach(attachment)
        lease.seal()


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(seed, marks=pytest.mark.system) for seed in range(QUICK, 200))]
)
async def test_a_confirmed_load_is_exact_nothing_else_is_touched_and_every_lease_ends(seed):
    dice = random.Random(seed)
    groups = draw_groups(dice)
    their_tp, our_tp = (dice.choice([1, 1, 2, 3]) for _ in range(2))
    if any(layout.sharing == "opaque" for layout in groups.values()):
        our_tp = their_tp
    blocks = {name: dice.sample(range(BLOCKS), dice.choice([0, 1, 5, 9])) for name in groups}
    skip = {name: dice.choice([0, dice.randint(0, len(blocks[name]))]) for name in groups}
    left = {name: len(blocks[name]) - skip[name] for name in groups}
    into = {name: dice.sample(range(BLOCKS), dice.choice([n, n, n // 2])) for name, n in left.items()}
    growing, by_key, counted, shuffled = (dice.random() < chance for chance in (0.5, 0.5, 0.2, 0.3))
    attachment = dice.choice([None, b"", b"a token"])
    mishap = dice.choice([None, None, None, "cancel", "revoke"])
    link = {"transport": dice.choice(["tcp", "shm"]), "verify": dice.random() < 0.5}

    async with (
        engine(groups, their_tp, draw_stages(dice, groups), **draw_options(dice)) as owners,
        engine(groups, our_tp, draw_stages(dice, groups), **draw_options(dice), **link) as readers,
    ):
        named = {name: dice.randint(0, len(each)) if growing else len(each) for name, each in blocks.items()}
        leases = await offer_all(
            owners,
            {name: each[: named[name]] for name, each in blocks.items()},
            ready=False,
            readers=len(readers) if counted else None,
            key="request",
            growing=growing,
            attachment=None if growing else attachment,
        )
        manifests = keys_of(owners) if by_key else manifests_of(leases)
        if shuffled:
            dice.shuffle(manifests)
        loads = [
            asyncio.create_task(reader.load(manifests, own(reader, into), skip=own(reader, skip), timeout=30))
            for reader in readers
        ]
        prefills = asyncio.gather(
            *(
                prefill(random.Random(dice.random()), owner, lease, own(owner, blocks), {**named}, attachment)
                for owner, lease in zip(owners, leases, strict=True)
            )
        )
        await asyncio.sleep(dice.choice([0, 0.002, 0.01]))
        cancelled = dice.choice(loads) if mishap == "cancel" else None
        revoked = dice.choice(leases) if mishap == "revoke" else None
        for victim in filter(None, (cancelled, revoked)):
            victim.cancel()
        await prefills

        for reader, load in zip(readers, loads, strict=True):
            excused = [LeaseLost] if revoked else [asyncio.CancelledError] if load is cancelled else []
            with contextlib.suppress(*excused):
                done = await load
                assert has_loaded(reader, blocks, into, skip)
                assert (done.attachment, done.nbytes) == (attachment, sum(reader.bytes_read.values()))
            assert wrote_only(reader, into)
        for lease in leases:
            assert await asyncio.wait_for(lease.wait(), 30) == "released" or lease is revoked
            assert mishap or (lease.arrived and not lease.declined)
