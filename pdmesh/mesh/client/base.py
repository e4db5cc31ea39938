"""The calls that a Client, a Node, a Router and a loopback mesh all have."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Unpack

import msgspec
from msgspec.structs import replace

from pdmesh.mesh.protocol.messages import Chunk, Generate, NodeStatus, status_body
from pdmesh.mesh.protocol.validation import (
    checked_peer,
    make_request,
)
from pdmesh.request import SamplingOptions
from pdmesh.tracing import current_traceparent


class Caller(ABC):
    """The base of everything that has `generate` and `status`. A subclass says how they reach a daemon."""

    @abstractmethod
    def _stream(self, request: Generate) -> AsyncGenerator[list[Chunk], None]: ...

    @abstractmethod
    async def _nodes(self) -> list[NodeStatus]:
        """The daemon's nodes, with those that it has lately lost."""

    async def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        *,
        messages: Sequence[Mapping[str, str]] | None = None,
        peer: str | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> AsyncGenerator[Chunk, None]:
        """Stream the answer to a text, to token ids, or to a chat. Closing the generator aborts the request.

        `peer` is the control address of a node that may have a prefix of the prompt in its cache.
        An option of None keeps its default. A failure, before or after the first chunk, is a pdmesh.Error.
        """
        request = replace(make_request(prompt, messages, sampling), traceparent=current_traceparent())
        if peer is not None:
            request = replace(request, peer=checked_peer(peer))
        async with aclosing(self._stream(request)) as batches:
            async for batch in batches:
                for chunk in batch:
                    yield chunk

    async def status(self) -> dict[str, Any]:
        """What `GET /status` says."""
        return dict(msgspec.to_builtins(status_body(await self._nodes())))
