"""The scheduler's half: which requests load what, and whose blocks are held. It does no I/O.

It reads vLLM's requests by their attributes, and does not import vLLM.
"""

import logging
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pdmesh.control.keys import Keys
from pdmesh.errors import ProtocolError, Unauthorized
from pdmesh.integrations.vllm.plan import Observations, StepPlan, TokenSpan
from pdmesh.integrations.vllm.ticket import SealedTicket, prompt_hash

log = logging.getLogger(__name__)

FIELD = "pdmesh_ticket"


@dataclass
class PendingTicket:
    """A ticket at decode. The samples of n > 1 all bring the same one, as do the prompts of a list."""

    ticket: SealedTicket
    holders: set[str]  # every live request that brought it
    # Those of them that have its prompt and are not scheduled yet, with the tokens last known to be cached.
    eligible: dict[str, int]
    used: bool = False  # loaded or released: it is good for one or the other, once
    loader: str | None = None  # while the load runs


class AdapterScheduler:
    """The adapter's state in vLLM's scheduler: decode's pending tickets, and prefill's held blocks.

    Its decisions gather in a StepPlan, which the workers carry out in the next step.
    """

    def __init__(self, keys: Keys, block_size: int, *, recomputed: int = 1) -> None:
        """Decode computes the last `recomputed` tokens of a prompt itself, for it needs their logits."""
        self.addresses: tuple[str, ...] = ()  # of this engine's ranks
        self.observations = Observations()
        self._keys = keys
        self._block_size = block_size
        self._recomputed = recomputed
        self._plan = StepPlan()
        self._warned: set[str] = set()
        self._pending: dict[SealedTicket, PendingTicket] = {}
        self._pending_by_request: dict[str, PendingTicket] = {}
        self._loading: dict[str, PendingTicket] = {}
        self._offers: dict[tuple[str, str], SealedTicket] = {}  # by family and prompt
        self._held: dict[str, tuple[str, str]] = {}

    def take_plan(self) -> StepPlan:
        plan, self._plan = self._plan, StepPlan()
        return plan

    # Decode

    def on_new_request(self, request: Any) -> None:
        """Note a new request's ticket. With a bad one, the prompt is computed here, as with none."""
        if not has_flag(request, "do_remote_prefill"):
            return
        try:
            ticket = SealedTicket.unseal(request.kv_transfer_params.get(FIELD), self._keys)
        except (ProtocolError, Unauthorized) as error:
            if request.num_prompt_tokens > self._recomputed:
                self._refuse("signature" if isinstance(error, Unauthorized) else "malformed", error.message)
            return
        pending = self._pending.setdefault(ticket, PendingTicket(ticket, set(), {}))
        self._pending_by_request[request.request_id] = pending
        pending.holders.add(request.request_id)
        if ticket.prompt == prompt_hash(request):
            pending.eligible[request.request_id] = 0
        elif not request.abort_immediately:  # a rejection comes with a stand-in for its prompt
            self._refuse("prompt", "the ticket is for another prompt, cache salt or LoRA adapter")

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
        return max(0, int(min(pending.ticket.tokens, request.num_prompt_tokens - self._recomputed)) - cached)

    def on_allocated(self, request: Any, block_table: list[int], tokens: int) -> None:
        """vLLM has made room for a request, and wants the `tokens` after its cached ones loaded.

        They may be fewer than were loadable. It may be called again, with none.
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
            self._plan.loads.append(
                TokenSpan(request_id, pending.ticket, block_table, range(cached, cached + tokens))
            )
        self._release_if_unused(pending)

    def on_received(self, requests: Iterable[str]) -> None:
        """Note the requests whose loads have ended, well or not."""
        for request_id in requests:
            if pending := self._loading.pop(request_id, None):
                pending.loader = None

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

    def _release_if_unused(self, pending: PendingTicket) -> None:
        if not pending.used and not pending.eligible:
            pending.used = True
            self._plan.releases.append(pending.ticket)

    def _refuse(self, reason: str, message: str) -> None:
        self.observations.add("refused", reason)
        if reason not in self._warned:  # clients must not be able to fill the log
            self._warned.add(reason)
            log.warning("computing a prompt here, because %s (further cases are only counted)", message)

    # Prefill

    def offer(self, request: Any, block_table: list[int]) -> tuple[bool, str | None]:
        """For a request that has run to its end: whether its blocks are now held, and its sealed ticket."""
        tokens = min(request.num_computed_tokens, request.num_prompt_tokens - self._recomputed)
        if tokens < 1 or len(block_table) * self._block_size < tokens:
            return False, None
        request_id = request.request_id
        prompt = prompt_hash(request)
        # vLLM names the samples of n > 1 "0_parent", "1_parent" and so on, and returns one ticket for all.
        index, _, parent = request_id.partition("_")
        family = (parent if index.isdigit() else request_id, prompt)
        hold = family not in self._offers
        if hold:
            ticket = SealedTicket(
                addresses=self.addresses, nonce=secrets.token_hex(16), prompt=prompt, tokens=tokens
            )
            self._offers[family] = ticket
            self._held[request_id] = family
            self._plan.offers.append(TokenSpan(request_id, ticket, block_table, range(tokens)))
            self.observations.add("leases", len(self._held))
        return hold, self._offers[family].seal(self._keys)

    def on_sent(self, requests: Iterable[str]) -> None:
        """Note the requests whose leases have ended, so that vLLM frees their blocks."""
        for request_id in requests:
            if family := self._held.pop(request_id, None):
                del self._offers[family]
                self.observations.add("leases", len(self._held))


def has_flag(request: Any, flag: str) -> bool:
    """Whether a request's `kv_transfer_params` set this flag."""
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))
