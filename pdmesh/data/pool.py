"""A KV cache as torch tensors: allocated here, or an engine's own."""

from collections.abc import Sequence
from numbers import Integral
from typing import Self

import torch

from pdmesh.data.memory import Memory, allocate, page_shape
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
        if not isinstance(blocks, Integral) or blocks < 1:
            raise ConfigError(f"a pool needs a whole number of blocks, at least one block, not {blocks!r}")
        try:
            device = torch.device(device)
        except (RuntimeError, TypeError):
            raise ConfigError(f"{device!r} is not a device: write cpu, cuda or cuda:N") from None
        memory = allocate(int(blocks) * layout.block_bytes, device)
        typed = memory.view(getattr(torch, layout.dtype))
        inside = (2, layout.block_size, layout.head_dim) if layout.page_format == PLAIN else (-1,)
        self._adopt(
            layout, [[layer] for layer in typed.view(layout.layers, blocks, len(layout.heads), *inside)]
        )

    @classmethod
    def wrap(
        cls, layout: KVLayout, tensors: Sequence[Layer], dims: str | Sequence[str] | None = None
    ) -> Self:
        """Use an engine's own cache, one tensor or one `(k, v)` pair a layer. Nothing is ever copied.

        Tensors are [block, head, kv, token, dim], a pair's without kv, or [block, head, values], unless
        `dims` names their axes in order, from those five. Any strides will do while "dim" is dense.
        """
        _check_layout(layout)
        if not isinstance(tensors, Sequence | torch.Tensor):
            raise ConfigError(f"give the layers in order, as a list, not as {type(tensors).__name__}")
        if len(tensors) != layout.layers:
            raise ConfigError(f"the layout has {layout.layers} layers, but {len(tensors)} were given")
        names = dims.replace(",", " ").split() if isinstance(dims, str) else dims
        layers = [list(layer) if isinstance(layer, list | tuple) else [layer] for layer in tensors]
        pool = cls.__new__(cls)
        pool._adopt(layout, [[_arranged(tensor, names, layout) for tensor in layer] for layer in layers])
        if names is None and layout.page_format == PLAIN:
            for number, layer in enumerate(layers):
                _check_order(layer, number, layout)
        return pool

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


def _check_order(tensors: list[torch.Tensor], number: int, layout: KVLayout) -> None:
    """Refuse axes in another order, which would fit the page just as well, and scramble it for a peer."""
    for tensor in tensors:
        row = layout.head_dim * ITEM_BYTES[layout.dtype] // tensor.element_size()
        page = (2, layout.block_size, row)
        wanted = page[len(tensors) - 1 :]  # each tensor of a (k, v) pair lacks the first axis
        if tensor.ndim > 3 and tensor.shape[2:] != wanted:
            raise ConfigError(
                f"layer {number}, {tuple(tensor.shape)}, is not [block, head, {str(wanted)[1:-1]}]: "
                "name its axes with dims="
            )


def _arranged(tensor: torch.Tensor, dims: Sequence[str] | None, layout: KVLayout) -> torch.Tensor:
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
    sizes = {"kv": 2, "token": layout.block_size, "dim": layout.head_dim}
    for axis, size in zip(dims, tensor.shape, strict=True):
        if layout.page_format == PLAIN and size != sizes.get(axis, size):
            raise ConfigError(f'axis "{axis}" has size {size}, but the layout says {sizes[axis]}')
    view = tensor.detach().permute([dims.index(axis) for axis in named])
    return view if "head" in named else view.unsqueeze(1)


def _as_pages(tensors: list[torch.Tensor], number: int, layout: KVLayout) -> list[torch.Tensor]:
    """Byte views of one layer's tensors, each [block, head, half, row, byte]."""
    heads, halves, rows, row_bytes = page_shape(layout)
    if len(tensors) not in (1, halves):
        raise ConfigError(f"layer {number} has {len(tensors)} tensors: give one, or a (k, v) pair")
    views = []
    for tensor in tensors:
        what = f"layer {number}, {tuple(tensor.shape)} of {str(tensor.dtype).removeprefix('torch.')},"
        if tensor.dtype not in (getattr(torch, layout.dtype), torch.uint8):
            raise ConfigError(f"{what} is not of the layout's dtype, {layout.dtype}")
        if tensor.ndim < 3 or not tensor.numel() or tensor.shape[1] != heads:
            raise ConfigError(f"{what} is not [block, {heads} heads, ...]: name its axes with dims=")
        page_bytes = tensor[0].nbytes * len(tensors)
        if page_bytes != layout.page_bytes:
            raise ConfigError(
                f"{what} has pages of {page_bytes} bytes; the layout's have {layout.page_bytes}"
            )
        try:
            view = tensor.view(torch.uint8).view(-1, heads, halves // len(tensors), rows, row_bytes)
        except RuntimeError:
            view = None
        if view is None or (view.stride(-1) != 1 and row_bytes > ITEM_BYTES[layout.dtype]):
            raise ConfigError(f"{what} would need a copy: strides {tensor.stride()} scatter a token's values")
        views.append(view)
    return views
