"""Engines of several groups, ranks and pipeline stages: a connector for each rank, and known contents."""

import contextlib
import dataclasses
import functools
import zlib

import numpy as np
import torch

from pdmesh import Connector, KVLayout, KVPool, Manifest
from pdmesh.layout import head_bytes

BLOCKS = 12
HYBRID = {
    "full": KVLayout(layers=4, kv_heads=8, head_dim=16, block_size=8),
    "window": KVLayout(layers=3, kv_heads=2, head_dim=8, v_head_dim=4, block_size=4, sharing="replicated"),
    "state": KVLayout(layers=2, kv_heads=1, head_dim=1, dtype="uint8", page_bytes=200, sharing="opaque"),
}


def rank_layouts(groups, tp=1, stages=None):
    """Each rank's layouts, in rank order. A stage is the layers that it has of each group."""
    stages = stages or [{name: range(layout.layers) for name, layout in groups.items()}]
    return [
        {
            name: dataclasses.replace(
                groups[name],
                layers=len(layers),
                first_layer=layers.start,
                total_layers=groups[name].layers,
                tp_size=tp,
                tp_rank=rank,
            )
            for name, layers in stage.items()
        }
        for stage in stages
        for rank in range(tp)
    ]


@functools.cache
def _head(name, layer, head, nbytes):
    generator = np.random.default_rng([zlib.crc32(name.encode()), layer, head])
    return generator.integers(1, 256, (BLOCKS, nbytes), dtype=np.uint8)


def truth(name, layout):
    """What a rank holds once it has computed every block, as [layer, block, head, byte]. No byte is zero."""
    layers = [
        [_head(name, layer, head, head_bytes(layout)) for head in layout.heads] for layer in layout.stage
    ]
    return np.array(layers).transpose(0, 2, 1, 3)


def pages(pool):
    """Each layer's bytes, as [block, head, byte]: a view, unless the pool is on a GPU."""
    return [layer.cpu().numpy() for layer in _layer_bytes(pool)]


def _layer_bytes(pool):
    shape = (pool.blocks, len(pool.layout.heads), -1)
    return [pool.layer(layer).view(torch.uint8).view(shape) for layer in range(pool.layout.layers)]


def compute(connector, name, blocks=slice(None), layers=None):
    pool = connector.pools[name]
    for page, computed in zip(_layer_bytes(pool)[:layers], truth(name, pool.layout), strict=False):
        page[blocks] = torch.from_numpy(computed[blocks]).to(pool.device)


def pools_for(layouts):
    return {name: KVPool(layout, BLOCKS) for name, layout in layouts.items()}


@contextlib.asynccontextmanager
async def engine(groups, tp=1, stages=None, *, computed=False, **options):
    async with contextlib.AsyncExitStack() as stack:
        ranks = [
            await stack.enter_async_context(Connector(pools_for(layouts), **options))
            for layouts in rank_layouts(groups, tp, stages)
        ]
        for rank in ranks if computed else ():
            for name in rank.pools:
                compute(rank, name)
        yield ranks


def own(connector, by_group):
    """The part of a mapping that concerns this connector's groups."""
    return {name: value for name, value in by_group.items() if name in connector.pools}


async def offer_all(owners, blocks, **options):
    return [await owner.offer(own(owner, blocks), **{"readers": None} | options) for owner in owners]


def manifests_of(leases):
    return [Manifest.from_bytes(lease.manifest.to_bytes()) for lease in leases]


def keys_of(owners, key="request"):
    return [Manifest(address=owner.address, key=key) for owner in owners]


def has_loaded(reader, blocks, into, skip=None):
    """Whether `into` holds those blocks, byte for byte, and nothing else was written."""
    for name, pool in reader.pools.items():
        expected = np.zeros_like(np.array(pages(pool)))
        ours = into.get(name, [])
        theirs = blocks.get(name, [])[(skip or {}).get(name, 0) :][: len(ours)]
        expected[:, ours] = truth(name, pool.layout)[:, theirs]
        if not np.array_equal(pages(pool), expected):
            return False
    return True


def wrote_only(reader, into):
    return not any(
        np.delete(pages(pool), into.get(name, []), axis=1).any() for name, pool in reader.pools.items()
    )
