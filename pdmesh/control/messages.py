"""The frames of the control plane, and the hello. docs/protocol.md describes the conversation.

Everything is a msgpack map. Unknown fields are ignored, so a later version can add some.
"""

from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from pdmesh.errors import ConfigError, Error, InvalidRequest, Mismatch, ProtocolError, error_class
from pdmesh.layout import KVLayout, check_compatible, check_equal

VERSIONS = (1, 1)  # the oldest and the newest that this release speaks
MAX_FRAME_BYTES = 64 << 20

Request = TypeVar("Request")
Response = TypeVar("Response")
T = TypeVar("T")
Budget = Annotated[float, Meta(ge=0, le=1e9)]  # seconds left: clocks never cross the wire


class Hello(Struct, frozen=True, kw_only=True, tag="hello"):
    """Each end's first frame. An end that holds no KV has no layout."""

    versions: tuple[int, int] = VERSIONS
    epoch: str  # fresh for every endpoint, so that a restart shows
    layout: KVLayout | None = None
    model_id: str = ""
    transports: dict[str, str] = {}  # by name: empty if this end has it, else why not
    silence_seconds: Annotated[float, Meta(gt=0)] = 10.0  # this end hangs up after so long a silence
    challenge: Annotated[str, Meta(max_length=64)] = ""  # a caller's, fresh for each connection
    proofs: Annotated[tuple[str, ...], Meta(max_length=8)] = ()  # that challenge, signed with each secret

    @property
    def ranks(self) -> int:
        """How many tensor-parallel ranks this end's engine has."""
        return self.layout.tp_size if self.layout else 1

    def version_with(self, peer: "Hello") -> int:
        """The highest version that both speak."""
        version = min(self.versions[1], peer.versions[1])
        if version < max(self.versions[0], peer.versions[0]):
            raise Mismatch(f"protocol differs: versions {self.versions} here, {peer.versions} at the peer")
        return version

    def check_kv(self, peer: "Hello") -> None:
        """Raise Mismatch unless KV means the same at both ends."""
        if self.layout is None or peer.layout is None:
            raise Mismatch("layout differs: one of the two holds no KV")
        check_compatible(self.layout, peer.layout)
        check_equal("model_id", self.model_id, peer.model_id)


class Call(Struct, tag="call"):
    id: int
    method: str
    budget: Budget | None
    body: Raw


class Reply(Struct, tag="reply", omit_defaults=True):
    id: int
    body: Raw
    last: bool = False


class End(Struct, tag="end"):
    """A stream has no more replies."""

    id: int


class Failure(Struct, tag="failure"):
    id: int
    code: str
    message: str
    peer: str | None = None
    stage: str | None = None

    @classmethod
    def of(cls, call: int, error: Error) -> "Failure":
        printable = error.message.encode(errors="replace").decode()[:4096]
        return cls(call, type(error).__name__, printable, error.peer, error.stage)

    def error(self) -> Error:
        return error_class(self.code)(self.message, peer=self.peer, stage=self.stage)


class Cancel(Struct, tag="cancel"):
    id: int


class Ping(Struct, tag="ping"):
    pass


class Goodbye(Struct, tag="goodbye"):
    reason: str


Frame = Hello | Call | Reply | End | Failure | Cancel | Ping | Goodbye


class Method(Generic[Request, Response]):
    """A call's name and types. Annotate the constant, since a response may be a union or None."""

    def __init__(self, name: str, request: type[Request], response: Any) -> None:
        self.name = name
        self.request: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(request)
        self.response: msgspec.msgpack.Decoder[Response] = msgspec.msgpack.Decoder(response)


def encode(message: object) -> bytes:
    try:
        data = msgspec.msgpack.encode(message)
    except (UnicodeError, OverflowError, TypeError) as error:
        raise InvalidRequest(f"the message cannot be encoded: {error}") from None
    if len(data) > MAX_FRAME_BYTES:  # the peer would hang up on it, and on every other call
        raise InvalidRequest(f"a message of {len(data):,} bytes is over the limit of {MAX_FRAME_BYTES:,}")
    return data


def decode(decoder: msgspec.msgpack.Decoder[T], data: bytes | Raw) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, RecursionError, UnicodeError, ConfigError) as error:
        raise ProtocolError(f"malformed message: {error}") from None
