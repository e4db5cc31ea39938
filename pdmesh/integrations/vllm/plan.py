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


@dataclass
class PrefillPlan:
    """What the workers do with their leases in one step, in this order."""

    withdrawals: list[str] = field(default_factory=list)  # requests whose early offer got no ticket
    offers: list[RequestBlocks] = field(default_factory=list)
    held: list[str] = field(default_factory=list)  # requests whose blocks vLLM frees when the lease ends
    early_offers: list[RequestBlocks] = field(default_factory=list)  # of blocks that this step completes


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
