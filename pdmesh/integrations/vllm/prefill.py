"""Prefill's part of the scheduler: which blocks are offered, and when. It does no I/O.

It reads vLLM's requests by their attributes, and does not import vLLM.
"""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pdmesh.control.keys import Keys
from pdmesh.errors import ProtocolError
from pdmesh.integrations.metrics import Observations
from pdmesh.integrations.vllm.plan import PrefillPlan, RequestBlocks
from pdmesh.integrations.vllm.rooms.card import CARD, ROOM, ServerCard
from pdmesh.integrations.vllm.rooms.offers import RoomScheduler
from pdmesh.integrations.vllm.tables import (
    TableRule,
    Tables,
    TableSlice,
    can_rewind,
    final_slices,
    offered_slices,
)
from pdmesh.integrations.vllm.ticket import SealedTicket, parameter, prompt_hash

Family = tuple[str, str]  # the parent of a request's samples, and their prompt's hash


@dataclass
class FirstLeg:
    """A running request whose KV is for a decode server."""

    request: Any
    family: Family
    tokens: int  # how many of the prompt's to offer
    early: RequestBlocks | None = None


class PrefillScheduler:
    """Prefill's state in vLLM's scheduler. Its decisions gather in a plan for the workers' next step.

    A request of one token is offered early, in the step that ends its prompt. So its offer is there before
    its ticket, and waits for no other request's step. Nobody can find an early offer without the ticket,
    which is given only if the request ends with those very blocks. Any other request is offered in the step
    after its end. A leg that has a room gets no ticket, and goes to `rooms`.
    """

    def __init__(
        self,
        keys: Keys,
        rules: Sequence[TableRule],
        observations: Observations,
        rooms: RoomScheduler,
        *,
        recomputed: int = 1,
    ) -> None:
        """Decode computes the last `recomputed` tokens of a prompt itself, for it needs their logits."""
        self.addresses: tuple[str, ...] = ()  # of this engine's workers, in rank order
        self.rooms = rooms
        self._keys = keys
        self._rules = rules
        self._observations = observations
        self._recomputed = recomputed
        self._plan = PrefillPlan()
        self._legs: dict[str, FirstLeg] = {}
        self._early: dict[Family, str] = {}  # the one sample that is offered early
        self._tickets: dict[Family, SealedTicket] = {}
        self._held: dict[str, Family] = {}
        self._leases = 0  # as last observed

    @property
    def card(self) -> ServerCard:
        return ServerCard(addresses=self.addresses, recomputed=self._recomputed)

    def take_plan(self) -> PrefillPlan:
        plan, self._plan = self._plan, PrefillPlan()
        plan.rooms = self.rooms.take_plan()
        self._count_leases()
        return plan

    def on_new_request(self, request: Any, cut: Callable[[Any, int], bool]) -> None:
        """Note a first leg. If its cache cannot be rewound, `cut` its prompt to the tokens on offer."""
        tokens = request.num_prompt_tokens - self._recomputed
        if not parameter(request, "do_remote_decode") or parameter(request, CARD) is not None or tokens < 1:
            return
        # vLLM names the samples of n > 1 "0_parent", "1_parent" and so on, and returns one ticket for all.
        index, _, parent = request.request_id.partition("_")
        if parameter(request, ROOM) is not None:
            self._enter_room(request, cut, offers=index == "0" or not index.isdigit())
            return
        prompt = prompt_hash(request, tokens if parameter(request, "pdmesh_prefix") else None)
        family = (parent if index.isdigit() else request.request_id, prompt)
        if can_rewind(self._rules) or cut(request, tokens):
            self._legs[request.request_id] = FirstLeg(request, family, tokens)

    def on_scheduled(self, scheduled: Mapping[str, int], tables_of: Callable[[str], Tables]) -> None:
        """Make the early offers of a step, which computes so many tokens of each request."""
        for request_id in self._legs.keys() & scheduled.keys():
            leg = self._legs[request_id]
            request, computed = leg.request, leg.request.num_computed_tokens
            if computed >= request.num_prompt_tokens:
                continue
            self._withdraw(leg)  # it was preempted, if it has an offer
            if request.max_tokens > 1 or computed + scheduled[request_id] < request.num_prompt_tokens:
                continue
            slices = offered_slices(self._rules, tables_of(request_id), leg.tokens)
            if slices and leg.family not in self._early and leg.family not in self._tickets:
                leg.early = self._new_offer(leg, slices, pending=False)
                self._early[leg.family] = request_id
                self._plan.early_offers.append(leg.early)

    def on_finished(self, request: Any, tables: Tables, *, completed: bool) -> tuple[bool, str | None]:
        """Forget a request. Returns whether its blocks are now held, and its sealed ticket if it has one."""
        self.rooms.on_finished(request, tables, completed=completed)
        leg = self._legs.pop(request.request_id, None)
        if leg is None:
            return False, None
        computed = request.num_computed_tokens
        slices = final_slices(self._rules, tables, leg.tokens, computed) if completed else None
        if not slices or leg.family in self._tickets:
            self._withdraw(leg)
            return False, self._tickets[leg.family].seal(self._keys) if slices else None
        offer = leg.early
        if offer and offer.slices == slices:
            del self._early[leg.family]
        else:
            self._withdraw(leg)
            offer = self._new_offer(leg, slices, pending=True)
            self._plan.offers.append(offer)
        self._tickets[leg.family] = offer.ticket
        self._held[offer.request] = leg.family
        self._plan.held.append(offer.request)
        self._count_leases()
        return True, offer.ticket.seal(self._keys)

    def on_sent(self, requests: Iterable[str], keys: Iterable[str] = ()) -> None:
        """Note the leases that have ended: of `requests`, whose blocks vLLM frees, and of rooms by `keys`."""
        for request_id in requests:
            if family := self._held.pop(request_id, None):
                del self._tickets[family]
        self.rooms.on_ended(keys)
        self._count_leases()

    def _enter_room(self, request: Any, cut: Callable[[Any, int], bool], *, offers: bool) -> None:
        try:
            ticket = self.card.ticket_for(request)
        except ProtocolError:  # decode's leg has the same room, and reports it
            return
        late = request.max_tokens > 1  # it may go on writing after its prompt
        fits = can_rewind(self._rules) or cut(request, ticket.tokens)
        if offers and fits:
            self.rooms.add(request, ticket, late=late)
        elif offers:
            self.rooms.refuse(ticket)

    def _count_leases(self) -> None:
        if (leases := len(self._held) + self.rooms.open) != self._leases:
            self._leases = leases
            self._observations.add("leases", leases)

    def _new_offer(self, leg: FirstLeg, slices: list[TableSlice], *, pending: bool) -> RequestBlocks:
        ticket = SealedTicket(
            addresses=self.addresses,
            nonce=secrets.token_hex(16),
            prompt=leg.family[1],
            tokens=leg.tokens,
            pending=pending,
        )
        return RequestBlocks(leg.request.request_id, ticket, slices, leg.tokens)

    def _withdraw(self, leg: FirstLeg) -> None:
        if leg.early:
            self._plan.withdrawals.append(self._early.pop(leg.family))
            leg.early = None


def cut_prompt(request: Any, tokens: int, *, hash_block_size: int, hash_lookahead: int) -> bool:
    """Make a new request compute just its first `tokens`, and then end. Returns False if it must stay whole.

    Its one output token then follows the cut prompt. Routers discard it.
    """
    in_media = any(item.mm_position.offset + item.mm_position.length > tokens for item in request.mm_features)
    if in_media or request.resumable or request.skip_reading_external_kv:
        return False
    for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        if (whole := getattr(request, name)) is not None:
            setattr(request, name, whole[:tokens])  # not in place: other samples may share it
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens = tokens
    request.max_tokens = 1
    request.truncate_block_hashes(hash_block_size, hash_lookahead)
    return True
