"""A prefill server's card, and the ticket that each leg makes for itself from that and their room."""

import re
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from pdmesh import ProtocolError
from pdmesh.integrations.vllm.ticket import SealedTicket, SignedAddresses, parameter, prompt_hash

# Fields of kv_transfer_params.
ROOM = "pdmesh_room"
CARD = "pdmesh_card"
WAIT = "pdmesh_wait"
MAX_WAIT_SECONDS = 1e9


class ServerCard(SignedAddresses, frozen=True, kw_only=True):
    """Where a server's workers are, and how many of a prompt's last tokens they leave to decode."""

    NOUN: ClassVar[str] = "card"
    recomputed: Annotated[int, Meta(ge=1, lt=2**31)]

    def ticket_for(self, request: Any) -> SealedTicket:
        """The ticket of either leg, before its prompt is cut. Raises ProtocolError for a bad room."""
        room = parameter(request, ROOM)
        if not (isinstance(room, str) and re.fullmatch("[0-9a-f]{32}", room)):
            raise ProtocolError(f"{ROOM} must be 32 hex digits, in lower case")
        tokens = request.num_prompt_tokens - self.recomputed
        return SealedTicket(addresses=self.addresses, nonce=room, prompt=prompt_hash(request), tokens=tokens)


def wait_of(request: Any) -> float:
    """How long decode's leg waits for its offer. Raises ProtocolError if it does not say."""
    wait = parameter(request, WAIT)
    if type(wait) not in (int, float) or not 0 <= wait <= MAX_WAIT_SECONDS:
        raise ProtocolError(f"{WAIT} must be a finite number of seconds")
    return float(wait)
