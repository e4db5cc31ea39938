"""Pools with known contents, and ways to compare them."""

import os

import numpy as np
import torch

from pdmesh import KVLayout, KVPool

LAYOUT = KVLayout(layers=3, kv_heads=4, head_dim=32, block_size=8, dtype="float16")


def filled(layout=LAYOUT, blocks=32, seed=0):
    """A pool of random bytes, none of them zero."""
    pool = KVPool(layout, blocks)
    refill(pool, seed)
    return pool


def refill(pool, seed):
    generator = np.random.default_rng(seed)
    for layer in range(pool.layout.layers):
        data = pool.layer(layer).view(torch.uint8).numpy()
        data[:] = np.frombuffer(generator.bytes(data.size), dtype=np.uint8).reshape(data.shape) | 1


def contents(pool, blocks=None):
    """A copy of some blocks' bytes, as [layer, block, head, ...]."""
    index = list(range(pool.blocks) if blocks is None else blocks)
    return torch.stack(
        [pool.layer(layer)[index].cpu().view(torch.uint8) for layer in range(pool.layout.layers)]
    )


def same(source, blocks, destination, into):
    return torch.equal(contents(source, blocks), contents(destination, into))


def untouched(pool, apart_from=()):
    return not contents(pool, sorted(set(range(pool.blocks)) - set(apart_from))).any()


def rearranged(pool, dims):
    """A wrapped pool with the same logical contents, whose axes lie in memory in the order of `dims`."""
    order = [("block", "head", "kv", "token", "dim").index(axis) for axis in dims]
    tensors = [
        pool.layer(layer).permute(order).clone(memory_format=torch.contiguous_format)
        for layer in range(pool.layout.layers)
    ]
    return KVPool.wrap(pool.layout, tensors, dims=dims)


def open_descriptors():
    return len(os.listdir("/dev/fd"))
