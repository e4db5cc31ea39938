"""`kv_transfer_params`: how llm-d and vllm-router carry a ticket from a prefill node to a decode node."""

from typing import Any

import msgspec
from msgspec.structs import replace

from pdmesh.mesh.protocol.messages import Generate, Ticket
from pdmesh.mesh.protocol.validation import invalid

FIELD = "kv_transfer_params"
KEYS = ("remote_host", "remote_port", "remote_engine_id", "remote_block_ids")
# These go in `remote_engine_id`, since a router of the older spelling copies only the keys that it knows.
PACKED = ("epoch", "lease", "prompt_hash", "signature")
# Stands for a ticket that cannot be read. The node refuses it like any other bad one, and counts a recompute.
UNREADABLE = Ticket(host="", port=0, epoch="", lease="", blocks=[], signature="")


class Leg:
    """The part that a request plays, if any. An older spelling has the same keys at the body's top level."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._is_nested = isinstance(body.get(FIELD), dict)
        params = body[FIELD] if self._is_nested else body
        self.is_first = params.get("do_remote_decode") is True
        self.ticket = (
            _ticket(params) if params.get("do_remote_prefill") is True and not self.is_first else None
        )
        if self.is_first and body.get("stream"):
            raise invalid("stream", "a request with do_remote_decode cannot be streamed")

    def applied_to(self, requests: list[Generate]) -> list[Generate]:
        """A ticket names one prompt. Of a list, the first is split, and the decode node computes the rest."""
        if self.is_first:
            return [replace(requests[0], remote_decode=True)]
        return [replace(requests[0], ticket=self.ticket), *requests[1:]]

    def ended(self, reply: dict[str, Any], ticket: Ticket | None) -> dict[str, Any]:
        """The reply to a first leg. With no ticket, the second is a request like any other."""
        choices = [{**choice, "finish_reason": "remote_decode"} for choice in reply["choices"]]
        params = {
            "do_remote_decode": False,
            "do_remote_prefill": ticket is not None,
            **(_params(ticket) if ticket else dict.fromkeys(KEYS)),
        }
        return {**reply, "choices": choices, FIELD: params, **({} if self._is_nested else params)}


def _params(ticket: Ticket) -> dict[str, Any]:
    packed = ".".join(getattr(ticket, field) for field in PACKED)
    return dict(zip(KEYS, (ticket.host, ticket.port, packed, ticket.blocks), strict=True))


def _ticket(params: dict[str, Any]) -> Ticket:
    host, port, packed, _ = map(params.get, KEYS)  # the blocks are only for show
    parts = packed.split(".", len(PACKED) - 1) if isinstance(packed, str) else []
    fields: dict[str, Any] = {
        "host": host,
        "port": port,
        "blocks": [],
        **dict(zip(PACKED, parts, strict=False)),
    }
    try:
        return msgspec.convert(fields, Ticket, strict=False)  # a router may turn the port into a float
    except msgspec.ValidationError:
        return UNREADABLE
