"""Which owner a reader takes each of its layers and heads from. It does no I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from pdmesh.connector.ranks import Layouts, TpRank, in_group
from pdmesh.errors import Mismatch
from pdmesh.layout import KVLayout


class OwnerShare(NamedTuple):
    """What a reader takes of one group from one owner. Layers and heads are the whole model's."""

    layers: range
    heads: range


def assign_shares(ours: Layouts, owners: Mapping[int, Layouts]) -> dict[int, dict[str, OwnerShare]]:
    """The shares to read from each owner that is needed, by group. Raises Mismatch if they leave a gap."""
    if len(owners) == 1 and ours in owners.values():  # the usual case, for which a small load should not pay
        whole = {name: OwnerShare(layout.stage, layout.heads) for name, layout in ours.items()}
        return dict.fromkeys(owners, whole)
    shares: dict[int, dict[str, OwnerShare]] = {}
    for name, layout in ours.items():
        theirs = {index: layouts[name] for index, layouts in owners.items() if name in layouts}
        layer = layout.first_layer
        while layer < layout.stage.stop:
            stage = {index: each for index, each in theirs.items() if layer in each.stage}
            if not stage:
                raise _missing_layers(name, layout, layer, theirs.values())
            heads = dict(_assign_heads(name, layout, layer, stage))
            stops = {min(stage[index].stage.stop, layout.stage.stop) for index in heads}
            if len(stops) > 1:
                raise Mismatch(f"{in_group(name)}layers differ among the owners that hold layer {layer}")
            layers = range(layer, stops.pop())
            for index, held in heads.items():
                shares.setdefault(index, {})[name] = OwnerShare(layers, held)
            layer = layers.stop
    return shares


def shifted(numbers: range, first: int) -> range:
    """A share's layers or heads, as a pool that begins at `first` numbers them."""
    return range(numbers.start - first, numbers.stop - first)


def stage_of(layouts: Layouts) -> frozenset[tuple[str, range]]:
    """The layers of each group, which the ranks of one pipeline stage have in common."""
    return frozenset((name, layout.stage) for name, layout in layouts.items())


def has_every_rank(owners: Iterable[Layouts]) -> bool:
    """Whether each pipeline stage that is among these owners is there with all its ranks."""
    ranks = defaultdict(set)
    for layouts in owners:
        rank, size = TpRank.of(layouts)
        if size > 1:
            ranks[stage_of(layouts), size].add(rank)
    return all(len(present) == size for (_, size), present in ranks.items())


def is_replicated_stage(layouts: Layouts) -> bool:
    """Whether this owner is one of several pipeline stages, and other ranks have all that it has."""
    groups = layouts.values()
    return any(each.layers < each.total_layers for each in groups) and all(
        each.sharing != "opaque" and each.tp_size * len(each.heads) > each.kv_heads for each in groups
    )


def first_gap(ours: Layouts, stages: Collection[Layouts]) -> tuple[str, int] | None:
    """A group and a layer of ours that none of these pipeline stages holds."""
    for name, layout in ours.items():
        held = [stage[name].stage for stage in stages if name in stage]
        for layer in sorted({layout.first_layer, *(layers.stop for layers in held)}):
            if layer in layout.stage and not any(layer in layers for layers in held):
                return name, layer
    return None


def likely_owner(ours: Layouts, owners: int) -> int:
    """Where one of our neighbours is in a list in rank order, if its engine has the same stages as ours."""
    layout = max(ours.values(), key=lambda each: each.total_layers)
    place = layout.first_layer * layout.tp_size + layout.layers * layout.tp_rank
    return owners * place // (layout.total_layers * layout.tp_size)


def _assign_heads(
    name: str, ours: KVLayout, layer: int, stage: Mapping[int, KVLayout]
) -> Iterator[tuple[int, range]]:
    """The heads to read from each owner. Among replicas, readers prefer neighbours, and spread by rank."""
    own_rank = TpRank(ours.tp_rank, ours.tp_size)
    head, stop = ours.heads.start, ours.heads.stop
    while head < stop:
        holders = [index for index, layout in stage.items() if head in layout.heads]
        if not holders:
            given = ", ".join(f"{layout.tp_rank} of {layout.tp_size}" for layout in stage.values())
            raise Mismatch(
                f"{in_group(name)}tp_rank differs: rank {ours.tp_rank} of {ours.tp_size} here needs KV head "
                f"{head} of layer {layer}, which none of the manifests holds (they are from rank {given})"
            )
        if len(holders) > 1:
            near = [at for at in holders if own_rank.overlaps(TpRank(stage[at].tp_rank, stage[at].tp_size))]
            holders = near or holders
        index = holders[ours.tp_rank % len(holders)]
        heads = range(head, min(stop, stage[index].heads.stop))
        yield index, heads
        head = heads.stop


def _missing_layers(name: str, ours: KVLayout, layer: int, theirs: Iterable[KVLayout]) -> Mismatch:
    stop = min([ours.stage.stop, *(layout.first_layer for layout in theirs if layout.first_layer > layer)])
    missing = f"layer {layer}" if stop == layer + 1 else f"layers {layer} to {stop - 1}"
    return Mismatch(
        f"{in_group(name)}layers differ: this end needs {missing} of {ours.total_layers}, "
        "which none of the manifests holds"
    )
