"""A KV cache as torch tensors: allocated here, or an engine's own."""

import contextlib
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import torch

from pdmesh.data.addresses import pages_at
from pdmesh.data.memory import Memory, allocate, has_uneven_halves, page_shape, split_halves
from pdmesh.data.plan import HALF
from pdmesh.errors import ConfigError
from pdmesh.layout import ITEM_BYTES, PLAIN, KVLayout

Layer = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
AXES = ("block", "head", "kv", "token", "dim")


class KVPool:
    """A paged KV cache: `blocks` zeroed blocks of `layout`, or with `wrap` an engine's own tensors.

    Host memory is put on huge pages where the system has them.
    """

    def __init__(self, layout: KVLayout, blocks: int, device: str | torch.device = "cpu") -> None:
        _check_layout(layout)
        blocks = _block_count(blocks)
        memory = allocate(blocks * layout.block_bytes, _device(device))
        self._adopt(layout, [[_typed(layer, layout)] for layer in memory.view(layout.layers, blocks, -1)])

    @classmethod
    def wrap(
        cls, layout: KVLayout, tensors: Sequence[Layer], dims: str | Sequence[str] | None = None
    ) -> Self:
        """Use an engine's own cache, one tensor or one `(k, v)` pair a layer. Nothing is ever copied.

        Tensors are [block, head, kv, token, dim], a pair's without kv, or [block, head, values], unless
        `dims` names their axes in order, from those five. Any strides will do while "dim" is dense.
        If K and V differ in size, one tensor has no "kv" axis, and its last holds K and then V.
        """
        _check_layout(layout)
        if not isinstance(tensors, Sequence | torch.Tensor):
            raise ConfigError(f"give the layers in order, as a list, not as {type(tensors).__name__}")
        if len(tensors) != layout.layers:
            raise ConfigError(f"the layout has {layout.layers} layers, but {len(tensors)} were given")
        names = _axis_names(dims)
        layers = [list(layer) if isinstance(layer, list | tuple) else [layer] for layer in tensors]
        pool = cls.__new__(cls)
        pool._adopt(
            layout, [_arranged_layer(layer, number, names, layout) for number, layer in enumerate(layers)]
        )
        if names is None and layout.page_format == PLAIN:
            for number, layer in enumerate(layers):
                _check_order(layer, number, layout)
        return pool

    @classmethod
    def from_addresses(
        cls,
        layout: KVLayout,
        addresses: Sequence[int | tuple[int, int]],
        blocks: int,
        *,
        block_stride: int | tuple[int, int] | None = None,
        device: str | torch.device = "cpu",
        dims: str | Sequence[str] | None = None,
    ) -> Self:
        """Use memory that is known only by its addresses: block 0's in each layer, or a `(k, v)` pair.

        A page is dense, with its axes as in `wrap`, and "block" first among any `dims`. The next block is
        `block_stride` bytes on, by default straight after it. Keep the memory alive as long as the pool.
        """
        _check_layout(layout)
        layers = pages_at(layout, addresses, _block_count(blocks), block_stride, _device(device))
        names = _axis_names(dims)
        if names is None and len(layers[0]) == 2:
            names = (
                ["block", "head", "token", "dim"] if layout.page_format == PLAIN else ["block", "head", "dim"]
            )
        tensors: list[Any] = [[_typed(pages, layout, names) for pages in layer] for layer in layers]
        return cls.wrap(layout, tensors, names)

    def _adopt(self, layout: KVLayout, layers: list[list[torch.Tensor]]) -> None:
        self.layout = layout
        self._layers = layers
        self._memory = Memory([_as_pages(layer, number, layout) for number, layer in enumerate(layers)])
        self.blocks = layers[0][0].shape[0]
        self.device = layers[0][0].device

    def layer(self, index: int) -> torch.Tensor:
        """One layer, as [block, KV head, ...]. A layer that was wrapped as a pair is not one tensor."""
        if len(self._layers[index]) > 1:
            raise ConfigError(f"layer {index} was wrapped as a (k, v) pair: use those two tensors")
        return self._layers[index][0]

    def __repr__(self) -> str:
        return f"KVPool({self.layout}, blocks={self.blocks}, device='{self.device}')"


def memory_of(pool: KVPool) -> Memory:
    """The pool as the data plane sees it, which is no part of the public API."""
    return pool._memory


def _check_layout(layout: KVLayout) -> None:
    if not isinstance(layout, KVLayout):
        raise ConfigError(f"a pool needs a KVLayout, not {type(layout).__name__}")


def _block_count(blocks: object) -> int:
    if not isinstance(blocks, Integral) or blocks < 1:
        raise ConfigError(f"a pool needs a whole number of blocks, at least one block, not {blocks!r}")
    return int(blocks)


def _device(device: str | torch.device) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigError(f"{device!r} is not a device: write cpu, cuda or cuda:N") from None


def _axis_names(dims: str | Sequence[str] | None) -> Sequence[str] | None:
    return dims.replace(",", " ").split() if isinstance(dims, str) else dims


def _typed(pages: torch.Tensor, layout: KVLayout, dims: Sequence[str] | None = None) -> torch.Tensor:
    """Dense pages [block, byte] in the layout's dtype, with the axes `dims` or those of an allocated pool."""
    if dims is None:
        even = layout.page_format == PLAIN and not has_uneven_halves(layout)
        dims = AXES if even else ("block", "head", "dim")
    sizes = {"head": len(layout.heads), "kv": 2, "token": layout.block_size, "dim": -1}
    if dims and dims[0] == "block":
        with contextlib.suppress(KeyError, RuntimeError):
            return torch.unflatten(
                pages.view(getattr(torch, layout.dtype)), 1, [sizes[axis] for axis in dims[1:]]
            )
    raise ConfigError(
        f'dims {list(dims)} must be "block" and then the axes of a page, from {", ".join(sizes)}'
    )


def _head_shapes(layout: KVLayout, tensors: int) -> list[tuple[int, ...]]:
    """The shape of a head's part of a plain page, in each of a layer's tensors."""
    tokens, k, v = layout.block_size, layout.head_dim, layout.v_head_dim
    if tensors > 1:
        return [(tokens, k), (tokens, v)]
    return [(2, tokens, k) if k == v else (tokens, k + v)]


def _check_order(tensors: list[torch.Tensor], number: int, layout: KVLayout) -> None:
    """Refuse axes in another order, which would fit the page just as well, and scramble it for a peer."""
    for tensor, (*outer, dim) in zip(tensors, _head_shapes(layout, len(tensors)), strict=True):
        wanted = (*outer, dim * ITEM_BYTES[layout.dtype] // tensor.element_size())
        if tensor.ndim > 3 and tensor.shape[2:] != wanted:
            raise ConfigError(
                f"layer {number}, {tuple(tensor.shape)}, is not [block, head, {str(wanted)[1:-1]}]: "
                "name its axes with dims="
            )


def _arranged_layer(
    tensors: list[torch.Tensor], number: int, dims: Sequence[str] | None, layout: KVLayout
) -> list[torch.Tensor]:
    if len(tensors) not in (1, 2 if has_uneven_halves(layout) else page_shape(layout)[HALF]):
        raise ConfigError(f"layer {number} has {len(tensors)} tensors: give one, or a (k, v) pair")
    shapes = _head_shapes(layout, len(tensors))
    return [_arranged(tensor, dims, layout, shape[-1]) for tensor, shape in zip(tensors, shapes, strict=True)]


def _arranged(tensor: torch.Tensor, dims: Sequence[str] | None, layout: KVLayout, dim: int) -> torch.Tensor:
    """A view of `tensor` with its axes in the order of AXES."""
    if not isinstance(tensor, torch.Tensor):
        raise ConfigError(f"a layer must be a torch tensor or a (k, v) pair, not {type(tensor).__name__}")
    if dims is None:
        return tensor.detach()
    named = [axis for axis in AXES if axis in dims]
    if len(named) != len(dims) or "block" not in named or len(dims) != tensor.ndim:
        raise ConfigError(
            f"dims {list(dims)} must name each of the tensor's {tensor.ndim} axes once, "
            f'from {", ".join(AXES)}, and "block" among them'
        )
    sizes = {"kv": 2, "token": layout.block_size, "dim": dim}
    for axis, size in zip(dims, tensor.shape, strict=True):
        if layout.page_format == PLAIN and size != sizes.get(axis, size):
            raise ConfigError(f'axis "{axis}" has size {size}, but the layout says {sizes[axis]}')
    view = tensor.detach().permute([dims.index(axis) for axis in named])
    return view if "head" in named else view.unsqueeze(1)


def _as_pages(tensors: list[torch.Tensor], number: int, layout: KVLayout) -> list[torch.Tensor]:
    """Byte views of one layer's tensors, each [block, head, half, row, byte]."""
    _, halves, rows, row_bytes = page_shape(layout)
    if not has_uneven_halves(layout):
        return [
            _as_bytes(tensor, (halves // len(tensors), rows, row_bytes), number, layout) for tensor in tensors
        ]
    tokens = layout.block_size
    widths = [dim * ITEM_BYTES[layout.dtype] for dim in (layout.head_dim, layout.v_head_dim)]
    if len(tensors) == 2:
        pair = zip(tensors, widths, strict=True)
        return [_as_bytes(tensor, (1, tokens, width), number, layout) for tensor, width in pair]
    if tensors[0].ndim > 3:  # each token's K and then its V
        return list(
            _as_bytes(tensors[0], (1, tokens, sum(widths)), number, layout).tensor_split(widths[:1], -1)
        )
    return split_halves(_as_bytes(tensors[0], (1, 1, row_bytes), number, layout), tokens, widths[0])


def _as_bytes(
    tensor: torch.Tensor, head: tuple[int, int, int], number: int, layout: KVLayout
) -> torch.Tensor:
    """A byte view of `tensor` as [block, head, *head]."""
    heads = len(layout.heads)
    what = f"layer {number}, {tuple(tensor.shape)} of {str(tensor.dtype).removeprefix('torch.')},"
    if tensor.dtype not in (getattr(torch, layout.dtype), torch.uint8):
        raise ConfigError(f"{what} is not of the layout's dtype, {layout.dtype}")
    if tensor.ndim < 3 or not tensor.numel() or tensor.shape[1] != heads:
        raise ConfigError(f"{what} is not [block, {heads} heads, ...]: name its axes with dims=")
    wanted = heads * math.prod(head)
    if tensor[0].nbytes != wanted:
        pages = "pages" if wanted == layout.page_bytes else "half pages"
        raise ConfigError(f"{what} has {pages} of {tensor[0].nbytes} bytes; the layout's have {wanted}")
    try:
        view = tensor.view(torch.uint8).view(-1, heads, *head)
    except RuntimeError:
        view = None
    if view is None or (view.stride(-1) != 1 and head[-1] > ITEM_BYTES[layout.dtype]):
        raise ConfigError(f"{what} would need a copy: strides {tensor.stride()} scatter a token's values")
    return view
