"""Decode's part of the scheduler: which requests load what. It does no I/O.

It reads vLLM's requests by their attributes, and does not import vLLM.
"""

import logging
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pdmesh.control.keys import Keys
from pdmesh.errors import Error, Mismatch, ProtocolError, Unauthorized
from pdmesh.integrations.metrics import Observations
from pdmesh.integrations.vllm.plan import DecodePlan, RequestBlocks
from pdmesh.integrations.vllm.rooms.card import CARD, ROOM, ServerCard, wait_of
from pdmesh.integrations.vllm.rooms.report import RankResult, TicketReport
from pdmesh.integrations.vllm.tables import TableRule, Tables, can_rewind, missing_slices
from pdmesh.integrations.vllm.ticket import FIELD, SealedTicket, parameter

log = logging.getLogger(__name__)


@dataclass
class PendingTicket:
    """A ticket at decode. The samples of n > 1 all bring the same one, as do the prompts of a list."""

    ticket: SealedTicket
    wait: float | None  # for its offer, if it is a room's
    holders: set[str]  # every live request that brought it
    # Those of them that have its prompt and are not scheduled yet, with the tokens last known to be cached.
    eligible: dict[str, int]
    used: bool = False  # loaded or released: it is good for one or the other, once
    loader: str | None = None  # while the load runs
    report: TicketReport = field(default_factory=TicketReport)


class DecodeScheduler:
    """Decode's state in vLLM's scheduler. Its decisions gather in a plan for the workers' next step."""

    def __init__(
        self,
        keys: Keys,
        rules: Sequence[TableRule],
        observations: Observations,
        *,
        recomputed: int = 1,
        steps_in_flight: int = 1,
        consumer: bool = True,
    ) -> None:
        """Decode computes the last `recomputed` tokens of a prompt itself, for it needs their logits."""
        self._keys = keys
        self._rules = rules
        self._observations = observations
        self._recomputed = recomputed
        self._consumer = consumer
        self._plan = DecodePlan()
        self._overwritten: deque[Sequence[int]] = deque(maxlen=steps_in_flight)  # by step
        self._warned: set[str] = set()
        self._arrived: list[PendingTicket] = []  # since the last plan
        self._pending: dict[SealedTicket, PendingTicket] = {}
        self._pending_by_request: dict[str, PendingTicket] = {}
        self._loading: dict[str, PendingTicket] = {}
        self._reports: dict[str, TicketReport] = {}  # of the requests that have a room

    def take_plan(self, overwritten: Sequence[int] = ()) -> DecodePlan:
        """The plan of a step that begins by zeroing, or copying to, the blocks `overwritten`.

        A load can have such a block: the copy of a partial cache hit, or one that a preemption has freed.
        """
        plan, self._plan = self._plan, DecodePlan()
        self._overwritten.append(overwritten)
        if plan.loads and (pending_writes := set().union(*self._overwritten)):
            plan.overwritten = {
                load.request
                for load in plan.loads
                if not all(pending_writes.isdisjoint(each.blocks) for each in load.slices)
            }
        plan.holds = [pending.ticket for pending in self._arrived if not pending.used]
        self._arrived = []
        return plan

    def on_new_request(self, request: Any) -> None:
        """Note a new request's ticket. With a bad one, the prompt is computed here, as with none."""
        if parameter(request, "do_remote_prefill"):
            report = self._admit(request) if self._consumer else TicketReport("ConfigError")
            if parameter(request, ROOM) is not None:
                self._reports[request.request_id] = report

    def may_load(self, request: Any) -> bool:
        pending = self._pending_by_request.get(request.request_id)
        return pending is not None and request.request_id in pending.eligible and not pending.used

    def loadable_tokens(self, request: Any, cached: int) -> int | None:
        """How many tokens a load would add to the `cached` ones. Asking commits to nothing.

        None means to ask again: another sample is loading this prompt into the prefix cache.
        """
        pending = self._pending_by_request.get(request.request_id)
        if pending is None or request.request_id not in pending.eligible:
            return 0
        if pending.used:
            return None if pending.loader else 0
        pending.eligible[request.request_id] = cached
        stop: int = min(pending.ticket.tokens, request.num_prompt_tokens - self._recomputed)
        if stop > cached and not self._can_stop_at(stop, pending.ticket):
            pending.report.refusal = Mismatch.__name__
            return 0
        return max(0, stop - cached)

    def on_allocated(self, request: Any, tables: Tables, tokens: int) -> None:
        """vLLM has made room for a request, and wants the `tokens` after its cached ones loaded.

        They may be fewer than were loadable. It may be called again, with none. In `tables`, the blocks
        that came from the prefix cache are null.
        """
        request_id = request.request_id
        pending = self._pending_by_request.get(request_id)
        if pending is None:
            return
        cached = pending.eligible.pop(request_id, 0)
        if tokens:
            pending.used = True
            pending.loader = request_id
            self._loading[request_id] = pending
            self._plan_load(request_id, pending, tables, cached + tokens)
        self._release_if_unused(pending)

    def on_received(self, requests: Iterable[str], results: Iterable[RankResult] = ()) -> None:
        """Note the workers' `results` so far, and the requests whose loads have ended in all, well or not."""
        for result in results:
            self._loading[result.request].report.ranks.append(result)
        for request_id in requests:
            if pending := self._loading.pop(request_id, None):
                pending.loader = None
                pending.report.received = True

    def take_report(self, request: Any) -> dict[str, Any] | None:
        """The `kv_transfer_params` with which a request ends, if it has a room and was to load."""
        report = self._reports.pop(request.request_id, None)
        return report.as_params() if report else None

    def on_finished(self, request: Any) -> None:
        """Forget a request, cancel its load, and release its ticket if no other request can use it."""
        request_id = request.request_id
        pending = self._pending_by_request.pop(request_id, None)
        if pending is None:
            return
        if pending.loader == request_id:
            self._plan.cancels.append(request_id)
        pending.eligible.pop(request_id, None)
        pending.holders.remove(request_id)
        self._release_if_unused(pending)
        if not pending.holders:
            del self._pending[pending.ticket]

    def _admit(self, request: Any) -> TicketReport:
        card, wait = parameter(request, CARD), None
        try:
            if card is None:
                ticket = SealedTicket.unseal(parameter(request, FIELD), self._keys)
            else:
                ticket, wait = ServerCard.unseal(card, self._keys).ticket_for(request), wait_of(request)
        except (ProtocolError, Unauthorized) as error:
            if request.num_prompt_tokens <= self._recomputed:
                return TicketReport()
            return self._refuse("signature" if isinstance(error, Unauthorized) else "malformed", error)
        if ticket.tokens < 1:  # a room's prompt that is too short, or a rejection's stand-in
            return TicketReport()
        pending = self._pending.setdefault(ticket, PendingTicket(ticket, wait, set(), {}))
        self._pending_by_request[request.request_id] = pending
        pending.holders.add(request.request_id)
        if card is not None or ticket.is_for(request):
            pending.eligible[request.request_id] = 0
            self._arrived.append(pending)
        elif not request.abort_immediately:  # a rejection comes with a stand-in for its prompt
            error_text = "the ticket is for another prompt, cache salt or LoRA adapter"
            return self._refuse("prompt", Mismatch(error_text))
        return pending.report

    def _can_stop_at(self, stop: int, ticket: SealedTicket) -> bool:
        return stop == ticket.tokens or can_rewind(self._rules)

    def _plan_load(self, request_id: str, pending: PendingTicket, tables: Tables, stop: int) -> None:
        ticket = pending.ticket
        if self._can_stop_at(stop, ticket) and (slices := missing_slices(self._rules, tables, stop)):
            self._plan.loads.append(RequestBlocks(request_id, ticket, slices, stop, pending.wait))
        else:
            self._plan.failures.append(request_id)
            self._plan.releases.append(ticket)

    def _release_if_unused(self, pending: PendingTicket) -> None:
        if not pending.used and not pending.eligible:
            pending.used = True
            self._plan.releases.append(pending.ticket)

    def _refuse(self, reason: str, error: Error) -> TicketReport:
        self._observations.add("refused", reason)
        if reason not in self._warned:  # clients must not be able to fill the log
            self._warned.add(reason)
            log.warning("computing a prompt here, because %s (further cases are only counted)", error)
        return TicketReport(type(error).__name__)
