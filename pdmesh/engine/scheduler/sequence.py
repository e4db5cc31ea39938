"""What the scheduler keeps about a request, and what it hands to a runner."""

from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from pdmesh.cache.hashes import block_hashes
from pdmesh.errors import Error
from pdmesh.request import FinishReason, Logprobs, Sampling, Sent, Token

Sample = tuple[int, Logprobs | None]
NO_TOKEN = -1  # in a Sample: the logits allowed no choice


class Request:
    """One prompt. It is one sequence until its first tokens are known, and then one for each choice."""

    def __init__(
        self,
        prompt: Iterable[int],
        sampling: Sampling,
        *,
        max_tokens: int,
        stop_ids: frozenset[int] = frozenset(),
        prefill_only: bool = False,
        root: bytes | None = None,
        sent: tuple[Sent, ...] = (),
    ) -> None:
        """`root` is where its blocks' hashes start. Without one, only `hashes` set by hand are cached."""
        tokens = prompt[:] if isinstance(prompt, array) else array("q", prompt)  # a plan's are a byte each
        self.prompt_length = len(tokens)
        self.sampling = sampling
        self.max_tokens = max_tokens
        self.stop_ids = stop_ids
        self.root = root
        self.prefill_only = prefill_only
        # The choices that are resumed, and the tokens that each has in place of a first one.
        self.resumed = {at: each.token_ids for at, each in enumerate(sent) if each.token_ids}
        self.begun = False  # it has been admitted once
        self.cached_tokens = 0  # of the prompt, those that it could reuse then
        # The most tokens that a choice can have KV for. Its last token is never fed back.
        self.kv_length = len(tokens) + (0 if prefill_only else max_tokens - 1)
        self.sequences = [Sequence(self, tokens)]  # empty once it is over and holds nothing
        self.pinned = False  # a transfer may touch its blocks: they are neither preempted nor freed
        self.stopped = {at for at, each in enumerate(sent) if each.finished}  # ended by the caller
        self.output: deque[Token] = deque()
        self.error: Error | None = None

    def finish_reason(self, token: int, number: int) -> FinishReason | None:
        """Why a choice ends with this, its `number`th token."""
        if token in self.stop_ids:
            return "stop"
        return "length" if number >= self.max_tokens else None


class Sequence:
    """Tokens, and the blocks that hold KV for the first `computed` of them."""

    def __init__(self, request: Request, tokens: "array[int]", index: int = 0) -> None:
        self.request = request
        self.tokens = tokens
        self.index = index
        self.computed = 0
        self.blocks: list[int] = []
        self.hashes: list[bytes] = []  # of its full blocks, as far as `hash` has come
        self.committed = 0  # this many of its blocks are full, confirmed, and never written again
        self.fetching = False  # the tiers are looking for its blocks
        self.fetched = range(0)  # the positions of the blocks that they have ready
        self.refetched = False
        self.loading = False  # they are writing its blocks, which `computed` already counts
        self.row = -1  # of the request table, while it has blocks
        self.uploaded = 0  # how many of its blocks that row lists
        self.runnable = False
        self.busy = False  # in the step that is being computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.request.prompt_length

    @property
    def choices(self) -> range:
        """The choices whose next token follows from this sequence."""
        return range(self.index, self.index + 1) if self.generated else range(self.request.sampling.n)

    def making(self, block: int) -> bool:
        """Whether it will commit its block at this position, with no help from its caller."""
        return self.committed <= block < len(self.blocks) and (self.runnable or self.loading)

    def hash(self, block_size: int) -> None:
        """Bring `hashes` up to date with the tokens."""
        root, start = self.request.root, len(self.hashes) * block_size
        if root and start + block_size <= len(self.tokens):
            self.hashes += block_hashes(self.hashes[-1] if start else root, self.tokens[start:], block_size)


@dataclass(slots=True)
class Step:
    """One forward pass: `counts[i]` tokens of `sequences[i]`, from its `computed` on.

    Nothing changes these sequences' tokens or blocks until the step has ended.
    """

    sequences: list[Sequence]
    counts: list[int]
    decodes: int  # this many come first, and have one token each
    complete: int  # this many come first, reach their last token, and are sampled
