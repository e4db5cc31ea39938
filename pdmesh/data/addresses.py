"""Tensors over memory that is known only by its addresses, on the host or a GPU."""

import ctypes
import os
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from pdmesh.data.memory import bytes_at, has_uneven_halves, page_shape
from pdmesh.data.plan import ADDRESSES, HALF
from pdmesh.errors import ConfigError
from pdmesh.layout import ITEM_BYTES, KVLayout


def pages_at(
    layout: KVLayout, addresses: object, blocks: int, block_stride: object, device: torch.device
) -> list[list[torch.Tensor]]:
    """Each layer as [block, byte] tensors that own no memory: one, or one for K and one for V."""
    if not isinstance(addresses, Sequence):
        raise ConfigError(f"give the addresses in order, as a list, not as {type(addresses).__name__}")
    if len(addresses) != layout.layers:
        raise ConfigError(f"the layout has {layout.layers} layers, but {len(addresses)} were given")
    layers = [_numbers(f"layer {number}'s address", each, layout) for number, each in enumerate(addresses)]
    if len({len(layer) for layer in layers}) > 1:
        raise ConfigError("give every layer one address, or every layer a (k, v) pair")
    sizes = [layout.page_bytes] if len(layers[0]) == 1 else _half_bytes(layout)
    strides = sizes if block_stride is None else _numbers("block_stride", block_stride, layout)
    if len(strides) > len(sizes):
        raise ConfigError("block_stride can be a (k, v) pair only if the addresses are")
    shapes = list(zip(sizes, (strides[0], strides[-1]), strict=False))
    for size, stride in shapes:
        if stride < size:
            raise ConfigError(
                f"block_stride {stride} is less than the {size} bytes that each block has there"
            )
    return [
        [
            _checked_bytes_at(address, (blocks - 1) * stride + size, device).as_strided(
                (blocks, size), (stride, 1)
            )
            for address, (size, stride) in zip(layer, shapes, strict=True)
        ]
        for layer in layers
    ]


def _numbers(what: str, given: object, layout: KVLayout) -> list[int]:
    """One address or stride, or the two of a (k, v) pair."""
    numbers: list[Any] = list(given) if isinstance(given, list | tuple) and len(given) == 2 else [given]
    for number in numbers:
        if not isinstance(number, Integral) or int(number) not in ADDRESSES[1:]:
            raise ConfigError(f"{what} must be a positive integer or a (k, v) pair of them, not {given!r}")
        if number % ITEM_BYTES[layout.dtype]:
            raise ConfigError(f"{what}, {number}, is not a multiple of the size of {layout.dtype}")
    return [int(number) for number in numbers]


def _half_bytes(layout: KVLayout) -> list[int]:
    if has_uneven_halves(layout):
        dims = layout.head_dim, layout.v_head_dim
        return [layout.page_bytes * dim // sum(dims) for dim in dims]
    if page_shape(layout)[HALF] == 1:
        raise ConfigError("this layout's pages have no halves: give one address a layer")
    return [layout.page_bytes // 2] * 2


def _checked_bytes_at(address: int, nbytes: int, device: torch.device) -> torch.Tensor:
    where = f"the {nbytes:,} bytes at {address:#x}"
    if device.type not in ("cpu", "cuda"):
        raise ConfigError(f"a pool must be on the CPU or a CUDA device, not on {device}")
    if address + nbytes not in ADDRESSES or (device.type == "cpu" and not _mapped(address, nbytes)):
        raise ConfigError(f"{where} are not this process's memory on {device}: check `blocks` and `device`")
    try:
        tensor = bytes_at(address, nbytes, device)
    except (RuntimeError, AssertionError) as error:  # torch asserts on no CUDA
        raise ConfigError(f"cannot use {where} on {device}: {error}") from None
    if tensor.data_ptr() != address:  # torch has copied them from another device
        raise ConfigError(f"{where} are not on {device}")
    return tensor


def _mapped(address: int, nbytes: int) -> bool:
    """Whether the first and last byte can be read. The kernel tries, so a bad address is no crash."""
    out, into = os.pipe()
    try:
        for at in (address, address + nbytes - 1):
            os.write(into, (ctypes.c_char * 1).from_address(at))
    except OSError:
        return False
    finally:
        os.close(out)
        os.close(into)
    return True
