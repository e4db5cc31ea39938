"""The plans that the adapter's scheduler sends its workers for a step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pdmesh.integrations.vllm.tables import TableSlice
from pdmesh.integrations.vllm.ticket import SealedTicket


class RequestBlocks(NamedTuple):
    """The blocks that one request offers or loads, in each of vLLM's groups, for its first `tokens`."""

    request: str
    ticket: SealedTicket
    slices: list[TableSlice]
    tokens: int
    wait: float | None = None  # of a load in a room: how long its offer may take to come


class OfferGrowth(NamedTuple):
    """The blocks that a step adds to a room's offer. Each slice's `skip` counts those that it had."""

    more: RequestBlocks
    first: bool  # it opens the offer
    last: bool  # it seals the offer


@dataclass
class RoomPlan:
    """What the workers do with the offers in rooms in one step, in this order. Offers go by their keys."""

    revocations: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # offers that will never be made
    growth: list[OfferGrowth] = field(default_factory=list)  # behind the step's kernels


@dataclass
class PrefillPlan:
    """What the workers do with their leases in one step, in this order."""

    withdrawals: list[str] = field(default_factory=list)  # requests whose early offer got no ticket
    offers: list[RequestBlocks] = field(default_factory=list)
    held: list[str] = field(default_factory=list)  # requests whose blocks vLLM frees when the lease ends
    early_offers: list[RequestBlocks] = field(default_factory=list)  # of blocks that this step completes
    rooms: RoomPlan = field(default_factory=RoomPlan)


@dataclass
class DecodePlan:
    """What the workers do with tickets in one step, in this order."""

    holds: list[SealedTicket] = field(default_factory=list)  # to renew, until their load or release
    releases: list[SealedTicket] = field(default_factory=list)
    loads: list[RequestBlocks] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # requests that wait for a load that cannot be made
    cancels: list[str] = field(default_factory=list)  # requests that were aborted in mid-load
    # The loads into blocks that vLLM has yet to zero or copy to. They follow all that it has queued.
    overwritten: set[str] = field(default_factory=set)
