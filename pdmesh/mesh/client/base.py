"""`generate` and `status`: the calls that a Client, a Node, a Router and a loopback mesh all have."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec.structs import replace

from pdmesh.address import Address
from pdmesh.config.sources import suggestion
from pdmesh.errors import ConfigError, InvalidRequest
from pdmesh.mesh.protocol.messages import Chunk, Generate, Messages, Name, NodeStatus, Prompt
from pdmesh.request import Sampling
from pdmesh.tracing import current_traceparent

OPTIONS: Mapping[str, Any] = {field.name: field.type for field in msgspec.structs.fields(Sampling)}


class InvalidParameter(InvalidRequest):
    """A value that is wrong in itself. It is found before the request goes anywhere, so it never travels."""

    param: str | None = None
    code = "invalid_value"


def invalid(param: str, message: str, code: str = InvalidParameter.code) -> InvalidParameter:
    error = InvalidParameter(message)
    error.param, error.code = param, code
    return error


class Caller(ABC):
    @abstractmethod
    def _stream(self, request: Generate) -> AsyncGenerator[list[Chunk], None]: ...

    @abstractmethod
    async def _nodes(self) -> list[NodeStatus]: ...

    async def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        *,
        messages: Sequence[Mapping[str, str]] | None = None,
        peer: str | None = None,
        **sampling: Any,
    ) -> AsyncGenerator[Chunk, None]:
        """Stream the answer to a text, to token ids, or to a chat. Closing the generator aborts the request.

        `peer` is the control address of a node that may have a prefix of the prompt in its cache.
        An option of None keeps its default. A failure, before or after the first chunk, is a pdmesh.Error.
        """
        request = replace(make_request(prompt, messages, sampling), traceparent=current_traceparent())
        if peer is not None:
            request = replace(request, peer=_control_address(peer))
        async with aclosing(self._stream(request)) as batches:
            async for batch in batches:
                for chunk in batch:
                    yield chunk

    async def status(self) -> dict[str, Any]:
        """What `GET /status` says."""
        return {"nodes": msgspec.to_builtins(await self._nodes())}


def make_request(prompt: object, messages: object, options: Mapping[str, object]) -> Generate:
    """A request from a user's own values, or InvalidRequest naming the one that is wrong."""
    if (prompt is None) == (messages is None):
        raise InvalidRequest("give either a prompt or messages")
    sampling = {}
    for name, value in options.items():
        if name not in OPTIONS:
            raise invalid(name, f"unknown option {name!r}{suggestion(name, OPTIONS)}")
        if name == "stop" and isinstance(value, str):
            value = [value]
        if value is not None:
            sampling[name] = checked(name, value, OPTIONS[name])
    if messages is None:
        return Generate(prompt=checked("prompt", prompt, Prompt), sampling=Sampling(**sampling))
    turns = checked("messages", messages, Messages)
    for number, turn in enumerate(turns):
        for key in ("role", "content"):
            if key not in turn:
                raise invalid("messages", f"messages[{number}] has no {key!r}")
    return Generate(messages=turns, sampling=Sampling(**sampling))


def _control_address(peer: object) -> str:
    try:
        return str(Address.parse(checked("peer", peer, Name)))
    except ConfigError as error:
        raise InvalidRequest(f"peer must be a node's control address, and {error}") from None


def checked(name: str, value: object, kind: Any) -> Any:
    """`value` as a `kind`. Keys may be strings, which is how JSON writes the ids of a logit_bias."""
    try:
        converted = msgspec.convert(value, kind, str_keys=True)
        msgspec.msgpack.encode(converted)  # refuses a lone surrogate
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise invalid(name, f"{name} is not valid: {str(error).replace('`$', f'`{name}')}") from None
    return converted
