"""Why readers let a lease go, and whether all those that will come to it have. It does no I/O."""

from collections.abc import Collection
from typing import NamedTuple

from pdmesh.connector.protocol import Reason
from pdmesh.connector.ranks import Layouts, TpRank, overlap
from pdmesh.layout import KVLayout


class Departure(NamedTuple):
    """One reader's release."""

    reason: Reason
    layouts: Layouts  # the reader's
    neighbours: bool  # the ranks of its engine that are not this owner's neighbours may stay away

    def layers_of(self, name: str, owner: KVLayout) -> range:
        """The layers of an owner's group that this reader speaks for."""
        lone = self.layouts.get("")
        if self.reason == "refused" or not self.layouts or (lone and lone.layers == lone.total_layers):
            return owner.stage  # no other stage can load, or there is none
        return self.layouts[name].stage if name in self.layouts else range(0)


def all_have_left(ours: Layouts, departures: Collection[Departure]) -> bool:
    """Whether, for each of our layers, every rank that will come for it has come and gone."""
    own_rank = TpRank.of(ours)
    awaited = own_rank if all(each.neighbours for each in departures) else TpRank(0, 1)
    for name, layout in ours.items():
        left = {(each.layers_of(name, layout), TpRank.of(each.layouts)) for each in departures}
        # Only where a reader's stage ends can a layer have fewer readers than the one before.
        for layer in {
            layout.first_layer,
            *(layers.stop for layers, _ in left if layers.stop in layout.stage),
        }:
            ranks = {rank for layers, rank in left if layer in layers}
            sizes = {rank.size for rank in ranks}
            if not any(all((rank, size) in ranks for rank in awaited.overlapping(size)) for size in sizes):
                return False
    return True


def version_1_reason(ours: KVLayout, reader: KVLayout | None, *, confirmed: bool) -> Reason:
    """The reason that protocol 1 does not give. Its readers choose among replicas by their own rank."""
    if confirmed:
        return "read"
    if not reader:
        return "declined"
    replicas = max(1, ours.tp_size // ours.kv_heads)
    needed = overlap(ours.heads, reader.heads) and ours.tp_rank % replicas == reader.tp_rank % replicas
    return "declined" if needed else "unneeded"
