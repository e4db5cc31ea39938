"""Prefill's growing offers, in vLLM's scheduler. It does no I/O."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pdmesh.integrations.vllm.plan import OfferGrowth, RequestBlocks, RoomPlan
from pdmesh.integrations.vllm.tables import TableRule, Tables, TableSlice, final_slices, offered_slices
from pdmesh.integrations.vllm.ticket import SealedTicket


@dataclass
class RoomOffer:
    """One prompt's offer, from its request's arrival until every worker's lease has ended."""

    request: Any
    ticket: SealedTicket
    named: list[int]  # how many blocks of each table the workers have been given
    late: bool  # its blocks are named only when the request has ended
    leases: int = 0  # the workers that have one open
    sealed: bool = False
    pinned: list[Any] = field(default_factory=list)


class RoomScheduler:
    """The offers of prefill's legs that have a room. Its decisions gather in a plan for the next step.

    An offer opens in its prompt's first step, and each step adds the blocks of full attention that it fills.
    The last step adds all the others, and seals it.

    No load of an offer is confirmed before the seal. So until then vLLM may free the blocks as it likes, and
    the offer is revoked afterwards. From the seal on, that would be too late: vLLM can preempt a request
    whose last step is in flight, and zero its blocks before a worker hears of it. So a sealed offer has a
    reference of its own to each block, until every worker has said that its lease has ended.
    """

    def __init__(self, rules: Sequence[TableRule], manager: Callable[[], Any], *, unsettled: int = 0) -> None:
        """`manager` returns vLLM's KVCacheManager. A step may rewrite `unsettled` earlier tokens."""
        self._rules = rules
        self._manager = manager
        self._unsettled = unsettled
        self._plan = RoomPlan()
        self._offers: dict[str, RoomOffer] = {}  # by key
        self._running: dict[str, RoomOffer] = {}  # by request, until that ends or the offer is given up
        self.open = 0  # how many offers have leases

    @property
    def awaits_leases(self) -> bool:
        """Whether a lease has outlived its request, or holds blocks. A paused request causes no step."""
        return len(self._offers) > len(self._running) or any(each.sealed for each in self._running.values())

    def take_plan(self) -> RoomPlan:
        plan, self._plan = self._plan, RoomPlan()
        return plan

    def add(self, request: Any, ticket: SealedTicket, *, late: bool) -> None:
        """Note a new leg. Of the equal prompts of a list, the first one's offer stands for all."""
        if ticket.key not in self._offers:
            offer = RoomOffer(request, ticket, [0] * len(self._rules), late)
            self._offers[ticket.key] = self._running[request.request_id] = offer

    def refuse(self, ticket: SealedTicket) -> None:
        """Let decode know at once that it need not wait for this offer."""
        if ticket.key not in self._offers:
            self._plan.refusals.append(ticket.key)

    def on_scheduled(
        self, scheduled: Mapping[str, int], preempted: Iterable[str] = (), *, doubtful: bool = False
    ) -> None:
        """Grow the offers of a step, which computes so many tokens of each request.

        In a `doubtful` step another connector loads KV, and only the step's output says if that went well.
        """
        for request_id in self._running.keys() & preempted:
            offer = self._running[request_id]
            if any(offer.named) and not offer.sealed:
                self._revoke(offer)
        for request_id in self._running.keys() & scheduled.keys():
            offer = self._running[request_id]
            if offer.sealed:
                continue
            computed = offer.request.num_computed_tokens + scheduled[request_id]
            surplus = computed - offer.request.num_prompt_tokens  # vLLM may pad a step with drafts
            offer.late |= surplus > 0 or (doubtful and not any(offer.named))
            tables = self._manager().get_block_ids(request_id)
            if offer.late:
                self._grow(offer, self._filled(tables, 0))
            elif surplus < 0:
                self._grow(offer, self._filled(tables, computed - self._unsettled))
            else:
                self._seal(offer, offered_slices(self._rules, tables, offer.ticket.tokens))

    def on_finished(self, request: Any, tables: Tables, *, completed: bool) -> None:
        """Forget a request. vLLM may free its blocks."""
        offer = self._running.get(request.request_id)
        if offer and not completed:
            self._revoke(offer)
        elif offer and not offer.sealed:
            slices = final_slices(self._rules, tables, offer.ticket.tokens, request.num_computed_tokens)
            self._seal(offer, slices)
        self._running.pop(request.request_id, None)

    def on_ended(self, keys: Iterable[str]) -> None:
        """Note the leases that have ended, of which there is one for each offer in each worker."""
        for key in keys:
            offer = self._offers[key]
            offer.leases -= 1
            if not offer.leases:
                self.open -= 1
                del self._offers[key]
                if self._running.get(offer.request.request_id) is offer:
                    del self._running[offer.request.request_id]
                # Last block first, as vLLM frees a request's: so a prefix outlives what follows it.
                self._manager().block_pool.free_blocks(reversed(offer.pinned))

    def _filled(self, tables: Tables, tokens: int) -> list[Sequence[int]]:
        """The blocks that no token after the first `tokens` will change or drop."""
        return [
            table[: max(0, tokens) // rule.block_size] if rule.kind == "full" else ()
            for rule, table in zip(self._rules, tables, strict=True)
        ]

    def _seal(self, offer: RoomOffer, slices: list[TableSlice] | None) -> None:
        if not slices:
            self._revoke(offer)
            return
        pool = self._manager().block_pool
        offer.pinned = [pool.blocks[block] for each in slices for block in each.blocks]
        pool.touch(offer.pinned)
        offer.sealed = True
        self._grow(offer, [each.blocks for each in slices])

    def _grow(self, offer: RoomOffer, ready: Tables) -> None:
        """Give the workers those of the `ready` blocks that they do not have yet."""
        slices = [TableSlice(list(blocks[n:]), n) for blocks, n in zip(ready, offer.named, strict=True)]
        offer.named = [each.skip + len(each.blocks) for each in slices]
        more = RequestBlocks(offer.request.request_id, offer.ticket, slices, offer.ticket.tokens)
        self._plan.growth.append(OfferGrowth(more, first=not offer.leases, last=offer.sealed))
        if not offer.leases:
            offer.leases = len(offer.ticket.addresses)
            self.open += 1

    def _revoke(self, offer: RoomOffer) -> None:
        del self._running[offer.request.request_id]
        if offer.leases:
            self._plan.revocations.append(offer.ticket.key)
        else:
            del self._offers[offer.ticket.key]
            self.refuse(offer.ticket)
