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
from pdmesh.integrations.vllm.plan import Observations, Span, StepPlan
from pdmesh.integrations.vllm.ticket import SealedTicket, prompt_hash

log = logging.getLogger(__name__)

FIELD = "pdmesh_ticket"


@dataclass
class PendingTicket:
    """A ticket at decode. The samples of n > 1 all bring the same one, as do the prompts of a list."""

    ticket: SealedTicket
    holders: set[str]  # every live request that brought it
    # Those of them that have its prompt and are not scheduled yet, with the tokens last known to be cached.
    entitled: dict[str, int]
    spent: bool = False  # loaded or released: it is good for one or the other, once
    loader: str | None = None  # while the load runs


class Ledger:
    def __init__(self, keys: Keys, block_size: int, *, recomputed: int = 1) -> None:
        """Decode computes the last `recomputed` tokens of a prompt itself, for it needs their logits."""
        self.addresses: tuple[str, ...] = ()  # of this engine's ranks
        self.tally = Observations()
        self._keys = keys
        self._block_size = block_size
        self._recomputed = recomputed
        self._plan = StepPlan()
        self._warned: set[str] = set()
        self._claims: dict[SealedTicket, PendingTicket] = {}
        self._claim_of: dict[str, PendingTicket] = {}
        self._loading: dict[str, PendingTicket] = {}
        self._offers: dict[tuple[str, str], SealedTicket] = {}  # by family and prompt
        self._held: dict[str, tuple[str, str]] = {}

    def take_plan(self) -> StepPlan:
        plan, self._plan = self._plan, StepPlan()
        return plan

    # Decode

    def arrived(self, request: Any) -> None:
        """A request with a bad ticket is one without a ticket: its prompt is computed here."""
        if not asks(request, "do_remote_prefill"):
            return
        try:
            ticket = SealedTicket.unseal(request.kv_transfer_params.get(FIELD), self._keys)
        except (ProtocolError, Unauthorized) as error:
            if request.num_prompt_tokens > self._recomputed:
                self._refuse("signature" if isinstance(error, Unauthorized) else "malformed", error.message)
            return
        claim = self._claims.setdefault(ticket, PendingTicket(ticket, set(), {}))
        self._claim_of[request.request_id] = claim
        claim.holders.add(request.request_id)
        if ticket.prompt == prompt_hash(request):
            claim.entitled[request.request_id] = 0
        elif not request.abort_immediately:  # a rejection comes with a stand-in for its prompt
            self._refuse("prompt", "the ticket is for another prompt, cache salt or LoRA adapter")

    def may_load(self, request: Any) -> bool:
        claim = self._claim_of.get(request.request_id)
        return claim is not None and request.request_id in claim.entitled and not claim.spent

    def loadable(self, request: Any, cached: int) -> int | None:
        """How many tokens a load would add to the `cached` ones. Asking commits to nothing.

        None means to ask again: another sample is loading this prompt into the prefix cache.
        """
        claim = self._claim_of.get(request.request_id)
        if claim is None or request.request_id not in claim.entitled:
            return 0
        if claim.spent:
            return None if claim.loader else 0
        claim.entitled[request.request_id] = cached
        return max(0, int(min(claim.ticket.tokens, request.num_prompt_tokens - self._recomputed)) - cached)

    def allocated(self, request: Any, table: list[int], tokens: int) -> None:
        """vLLM has made room for a request, and wants the `tokens` after its cached ones loaded.

        They may be fewer than were loadable. It may be called again, with none.
        """
        name = request.request_id
        if not (claim := self._claim_of.get(name)):
            return
        cached = claim.entitled.pop(name, 0)
        if tokens:
            claim.spent, claim.loader = True, name
            self._loading[name] = claim
            self._plan.loads.append(Span(name, claim.ticket, table, range(cached, cached + tokens)))
        self._release_if_unwanted(claim)

    def received(self, requests: Iterable[str]) -> None:
        for name in requests:
            if claim := self._loading.pop(name, None):
                claim.loader = None

    def finished(self, request: Any) -> None:
        name = request.request_id
        if not (claim := self._claim_of.pop(name, None)):
            return
        if claim.loader == name:
            self._plan.cancels.append(name)
        claim.entitled.pop(name, None)
        claim.holders.remove(name)
        self._release_if_unwanted(claim)
        if not claim.holders:
            del self._claims[claim.ticket]

    def _release_if_unwanted(self, claim: PendingTicket) -> None:
        if not claim.spent and not claim.entitled:
            claim.spent = True
            self._plan.releases.append(claim.ticket)

    def _refuse(self, reason: str, why: str) -> None:
        self.tally.add("refused", reason)
        if reason not in self._warned:  # clients must not be able to fill the log
            self._warned.add(reason)
            log.warning("computing a prompt here, because %s (further cases are only counted)", why)

    # Prefill

    def offer(self, request: Any, table: list[int]) -> tuple[bool, str | None]:
        """For a request that has run to its end: whether its blocks are now held, and its sealed ticket."""
        tokens = min(request.num_computed_tokens, request.num_prompt_tokens - self._recomputed)
        if tokens < 1 or len(table) * self._block_size < tokens:
            return False, None
        name, prompt = request.request_id, prompt_hash(request)
        # vLLM names the samples of n > 1 "0_parent", "1_parent" and so on, and returns one ticket for all.
        index, _, parent = name.partition("_")
        family = (parent if index.isdigit() else name, prompt)
        if hold := family not in self._offers:
            ticket = SealedTicket(
                addresses=self.addresses, nonce=secrets.token_hex(16), prompt=prompt, tokens=tokens
            )
            self._offers[family], self._held[name] = ticket, family
            self._plan.offers.append(Span(name, ticket, table, range(tokens)))
            self.tally.add("leases", len(self._held))
        return hold, self._offers[family].seal(self._keys)

    def sent(self, requests: Iterable[str]) -> None:
        for name in requests:
            if family := self._held.pop(name, None):
                del self._offers[family]
                self.tally.add("leases", len(self._held))


def asks(request: Any, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))
