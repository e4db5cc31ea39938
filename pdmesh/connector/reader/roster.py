"""The owners that a call was given, and which of them this reader must talk to."""

from collections.abc import Collection, Iterable, Sequence

from pdmesh.connector.manifest import Manifest
from pdmesh.connector.ranks import Layouts, TpRank, are_neighbours
from pdmesh.connector.reader.context import ReaderContext
from pdmesh.connector.reader.rank_load import RankLoad
from pdmesh.connector.reader.shares import (
    first_gap,
    has_every_rank,
    is_replicated_stage,
    likely_owner,
    stage_of,
)
from pdmesh.errors import Error, InvalidRequest
from pdmesh.tasks import run_all

Manifests = Manifest | Sequence[Manifest]


class Roster:
    """A RankLoad for each manifest of one load, hold or release.

    A whole manifest says what its owner holds. One that has only a key does not, and its owner's hello costs
    a connection. So the list is taken to be in rank order, for as long as the hellos bear that out.
    """

    def __init__(self, context: ReaderContext, manifests: Manifests) -> None:
        given = manifests if isinstance(manifests, list | tuple) else [manifests]
        self.ranks = [RankLoad(context, each, len(given)) for each in given if isinstance(each, Manifest)]
        self.invalid: InvalidRequest | None = None  # to raise once the real manifests have been released
        if len(self.ranks) < len(given):
            self.invalid = InvalidRequest(
                "give a Manifest or a list of them; Manifest.from_bytes reads a serialized one"
            )
        self.met: dict[int, Layouts] = {}  # by index: the owners whose layouts are known
        self._ours = context.layouts
        # If a rank is missing from the list, some reader may take a replica that is not its neighbour.
        self._neighbours_suffice = True

    async def meet(self, *, check_links: bool) -> None:
        """Learn the layouts of our neighbours at least. Raises Mismatch if they do not go with ours."""
        by_key = len(self.ranks) > 1 and any(rank.keyed for rank in self.ranks)
        if not (by_key and await self._meet_in_rank_order(check_links)):
            await self._greet(range(len(self.ranks)), check_links)
            self._settle(has_every_rank(self.met.values()))
        if by_key:
            self.met = dict(sorted(self.met.items()))

    def to_hold(self) -> list[RankLoad]:
        """The owners that look to this reader to keep their leases alive, even with `readers=None`."""
        return [self.ranks[index] for index in self.met if self._is_awaited_by_rank(index)]

    def excuse(self, needed: Collection[int]) -> list[RankLoad]:
        """Return the owners that are not needed, and yet await our release. The others need no word at all.

        An owner that was not asked is taken to have made its offer as the needed ones did.
        """
        awaiting = []
        for index, rank in enumerate(self.ranks):
            if index not in needed:
                by_rank = all(self.ranks[each].by_rank for each in needed) if rank.keyed else rank.by_rank
                if by_rank and not self._is_awaited_by_rank(index):
                    rank.released = True
                else:
                    awaiting.append(rank)
        return awaiting

    def to_decline(self) -> list[RankLoad]:
        """The owners that may await our release, as far as can be told without asking any."""
        known = [rank.layouts for rank in self.ranks if rank.layouts]
        if len(known) < len(self.ranks):
            return self.ranks
        self._settle(has_every_rank(known))
        own_rank = TpRank.of(self._ours)
        return [
            rank
            for rank in self.ranks
            if not (rank.by_rank and self._neighbours_suffice) or own_rank.overlaps(TpRank.of(rank.layouts))
        ]

    def _settle(self, neighbours_suffice: bool) -> None:
        self._neighbours_suffice = neighbours_suffice
        for rank in self.ranks:
            rank.neighbours_suffice = neighbours_suffice

    def _is_awaited_by_rank(self, index: int) -> bool:
        """Whether that owner awaits this reader, if its offer had `readers=None`."""
        if not self._neighbours_suffice:
            return True
        return index in self.met and are_neighbours(self._ours, self.met[index])

    async def _greet(self, indexes: Iterable[int], check_links: bool) -> None:
        async def greet(index: int) -> None:
            try:
                self.met[index] = await self.ranks[index].greet(check_link=check_links)
            except Error as error:
                raise self.ranks[index].named(error) from error.__cause__

        keyed = []
        for index in indexes:
            if index in self.met:
                continue
            if self.ranks[index].keyed:
                keyed.append(index)
            else:
                await greet(index)  # which does not wait
        if keyed:
            await run_all([greet(index) for index in keyed])

    async def _meet_in_rank_order(self, check_links: bool) -> bool:
        """Greet our neighbours stage by stage, from the likeliest outwards. Returns False at any surprise."""
        first = likely_owner(self._ours, len(self.ranks))
        await self._greet([first], check_links)
        rank, size = TpRank.of(self.met[first])
        if len(self.ranks) % size or first % size != rank:
            return False
        ranks = {*TpRank.of(self._ours).overlapping(size)}
        # Where some ranks need not offer, a few of each stage could pass for all of one. Its two ends tell.
        if is_replicated_stage(self.met[first]):
            ranks |= {0, size - 1}
        stages: dict[int, Layouts] = {}
        stage = first // size
        while stage in range(len(self.ranks) // size):
            indexes = {stage * size + rank: rank for rank in ranks}
            await self._greet(indexes, check_links)
            stages[stage] = self.met[min(indexes)]
            for index, rank in indexes.items():
                layouts = self.met[index]
                if TpRank.of(layouts) != (rank, size) or stage_of(layouts) != stage_of(stages[stage]):
                    return False
            if not (gap := first_gap(self._ours, stages.values())):
                return True
            name, layer = gap
            earlier = any(name in each and layer < each[name].first_layer for each in stages.values())
            at_the_end = (max(stages) + 1) * size == len(self.ranks)
            stage = min(stages) - 1 if earlier or at_the_end else max(stages) + 1
        return False
