"""Pools with known contents, and ways to compare them."""

import os

import numpy as np
import torch

from pdmesh import KVLayout, KVPool

LAYOUT = KVLayout(layers=3, kv_heads=4, head_dim=32, block_size=8, dtype="float16")
UNEVEN = KVLayout(layers=2, kv_heads=4, head_dim=12, v_head_dim=7, block_size=4, dtype="float16")


def filled(layout=LAYOUT, blocks=32, seed=0, device="cpu"):
    """A pool of random bytes, none of them zero."""
    pool = KVPool(layout, blocks, device)
    refill(pool, seed)
    return pool


def refill(pool, seed):
    generator = np.random.default_rng(seed)
    for layer in range(pool.layout.layers):
        data = pool.layer(layer).view(torch.uint8)
        data.copy_(
            torch.from_numpy(np.frombuffer(generator.bytes(data.numel()), np.uint8) | 1).view(data.shape)
        )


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


def uneven(pool, form):
    """A pool whose K and V differ in size, wrapped in another form, and a function that reads its contents.

    The form is the order of a pair's axes, or "packed", where each token's V follows its K.
    """
    layout, layers = pool.layout, []
    for layer in range(layout.layers):
        halves = pool.layer(layer).tensor_split([layout.block_size * layout.head_dim], -1)
        layers.append([half.unflatten(-1, (layout.block_size, -1)) for half in halves])
    if form == "packed":
        tensors = [torch.cat(layer, -1) for layer in layers]
        wrapped = KVPool.wrap(layout, tensors)
        views = [tensor.tensor_split([layout.head_dim], -1) for tensor in tensors]
    else:
        order = [("block", "head", "token", "dim").index(axis) for axis in form.split()]
        dense = torch.contiguous_format
        tensors = [[half.permute(order).clone(memory_format=dense) for half in layer] for layer in layers]
        wrapped = KVPool.wrap(layout, tensors, dims=form)
        views = [[half.permute(*np.argsort(order)) for half in layer] for layer in tensors]

    def read():
        pages = [torch.cat([half.flatten(2) for half in layer], -1) for layer in views]
        return torch.stack(pages).view(torch.uint8)

    return wrapped, read


def open_descriptors():
    return len(os.listdir("/dev/fd"))
