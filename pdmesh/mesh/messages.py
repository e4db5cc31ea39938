"""What clients, routers and nodes say to each other. None of it needs torch."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from pdmesh.control.messages import Method
from pdmesh.request import FinishReason, Sampling, TokenId

MAX_MESSAGES = 16384

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Name = Annotated[str, Meta(max_length=4096)]
NodeRole = Literal["prefill", "decode", "both"]
Outcome = Literal["split", "local", "recomputed"]
Prompt = str | list[TokenId]
Messages = Annotated[list[dict[str, str]], Meta(min_length=1, max_length=MAX_MESSAGES)]


class Generate(Struct, frozen=True, omit_defaults=True):
    """One request: `messages` if there are any, else `prompt`."""

    prompt: Prompt = ""
    messages: Messages | None = None
    sampling: Sampling = Sampling()
    prefill: Name | None = None  # a control address, which a router fills in
    peer: Name | None = None  # the control address of a node that may have a prefix of the prompt


class Logprob(Struct, frozen=True, omit_defaults=True):
    id: TokenId
    text: str
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens in this one's place


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0  # of the prompt, those that some cache had; a hand-off is not a hit


class Summary(Struct, frozen=True):
    """Where the prompt's KV came from."""

    outcome: Outcome = "local"
    transport: str | None = None  # None: no read was completed
    nbytes: int = 0
    seconds: float = 0.0  # the whole load, which follows the prefill layer by layer
    wait_seconds: float = 0.0  # the part of it that came after the first token
    reason: str | None = None  # why the prompt was recomputed


class Chunk(Struct, frozen=True, omit_defaults=True):
    """A piece of choice number `index`. Only a request's very last chunk has `usage` and `handoff`."""

    token_ids: list[TokenId]
    text: str
    index: int = 0
    finish_reason: FinishReason | None = None
    logprobs: list[Logprob] | None = None  # one for each token
    usage: Usage | None = None
    handoff: Summary | None = None


class Model(Struct, frozen=True):
    name: Name
    max_length: int
    chat: bool  # whether it has a chat template


class Blocks(Struct, frozen=True):
    total: int
    free: int
    cached: int
    held: int


class NodeStatus(Struct, frozen=True, omit_defaults=True):
    """A node that is loading, or cannot be reached, has only the first five fields."""

    id: Name
    role: NodeRole
    state: Name
    pid: int
    http: Name
    blocks: Blocks | None = None
    leases: int | None = None
    running: int | None = None
    kv_bytes_read: dict[str, int] | None = None
    requests: dict[str, int] | None = None
    tiers: dict[str, dict[str, int]] | None = None
    peer_fetches: dict[str, int] | None = None


class Registration(Struct, frozen=True):
    node: NodeStatus
    address: Name  # the control address to dial
    model: Model


class Nothing(Struct, frozen=True):
    """A request that has no fields yet."""


# A reply is all the chunks that are waiting, so a busy loop sends fewer messages.
GENERATE: Method[Generate, list[Chunk]] = Method("generate", Generate, list[Chunk])
STATUS: Method[Nothing, list[NodeStatus]] = Method("status", Nothing, list[NodeStatus])
MODELS: Method[Nothing, list[Model]] = Method("models", Nothing, list[Model])
REGISTER: Method[Registration, None] = Method("register", Registration, None)
