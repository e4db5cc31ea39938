"""Continuous batching over a paged pool. It does no I/O, reads no clock and needs no tensors.

A sequence is new, waiting or admitted. Admission, in order of arrival, gives it a row and blocks for all
the tokens that it has, cached ones first; after that it takes a block at a time. When none is left, the
youngest sequence that is not pinned goes back to the head of the queue, and later recomputes what has
been evicted. Nothing holds blocks while it waits and any sequence fits in the pool alone, so there is
progress unless a caller keeps blocks pinned or lent.

Two kinds of waiting are outside the queue, and hold nobody up: for the tiers to look for a prefix, and
for an admitted sequence that is already computing it.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from pdmesh.config.schema import SchedulerConfig
from pdmesh.engine.scheduler.prefix_cache import PrefixCache
from pdmesh.engine.scheduler.rows import Rows
from pdmesh.engine.scheduler.sequence import NO_TOKEN, Request, Sample, Sequence, Step
from pdmesh.errors import EngineError, Error, Overloaded
from pdmesh.request import Token

# Admission leaves room for each choice to grow by this many tokens, or to its end if that is nearer.
# Most answers stop far short of max_tokens, so leaving room for all of that would idle the pool.
LOOKAHEAD = 256


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    """Blocks, and then sequences: running ones hold blocks, and waiting ones hold none."""

    total: int
    free: int
    cached: int
    held: int
    running: int
    waiting: int
    preemptions: int
    pending_tokens: int  # of prompts, still to compute here. A waiting one's cached prefix is not yet known
    prefix_queries: int  # prompt tokens looked up in the pool and the tiers
    prefix_hits: int


class Scheduler:
    """Any call may come between `schedule` and the `finish` or `abandon` of its step."""

    def __init__(self, config: SchedulerConfig, blocks: int, block_size: int) -> None:
        self.cache = PrefixCache(blocks, block_size)
        self.allocator = self.cache.allocator
        self.rows = Rows(min(config.max_running, blocks))
        self.changed: set[Request] = set()  # those with news for their callers; the driver empties it
        self._config = config
        self._block_size = block_size
        self._lookahead = self._blocks_for(LOOKAHEAD)
        self._new: set[Sequence] = set()
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._following: dict[Sequence, tuple[Sequence, int]] = {}  # whom each waits for, for which block
        self._admitted: dict[Sequence, None] = {}  # oldest first
        self._leaving: dict[Sequence, None] = {}  # ended, but a step or a load still touches their blocks
        self._settled = True  # no block has changed hands since admission was last tried
        self._preemptions = self._queries = self._hits = 0

    def stats(self) -> SchedulerStats:
        pool = self.allocator
        blocks = pool.total, pool.free, pool.cached, pool.held
        sequences = len(self._admitted), self._unseated, self._preemptions
        return SchedulerStats(*blocks, *sequences, self._pending_tokens(), self._queries, self._hits)

    def check_room(self) -> None:
        if self._unseated >= self._config.max_waiting:
            raise Overloaded(f"the queue is full (scheduler.max_waiting is {self._config.max_waiting})")

    def add(self, request: Request) -> None:
        """Give the request a place in the queue, where it stays until `reserve` or `run`."""
        self.check_room()
        self._new.update(request.sequences)
        self.cache.prefetch(request.sequences[0])

    def reserve(self, request: Request) -> None:
        """Allocate and pin the prompt's blocks, now or when there is room."""
        request.pinned = True
        self._enqueue(request.sequences[0])
        self._admit()

    def fill(self, request: Request, start: int, end: int) -> None:
        """Reserved blocks `start` to `end` hold confirmed KV. It is of no use if those before were lost."""
        lead, size = request.sequences[0], self._block_size
        end = min(end, (request.prompt_length - 1) // size)
        if start * size <= lead.computed < end * size:
            lead.computed = request.cached_tokens = end * size
            self.cache.commit(lead)

    def prefill(self, request: Request) -> None:
        """Compute a reserved prompt and its first tokens, and go no further."""
        request.sequences[0].runnable = True

    def run(self, request: Request, first: list[Token] | None = None, loaded: bool = False) -> None:
        """Unpin and run to the end. `first` were sampled elsewhere; `loaded`, the prompt's KV is here."""
        lead = request.sequences[0]
        request.pinned = False
        lead.runnable = True
        if loaded:  # without first tokens, the prompt's last token is computed again for its logits
            lead.computed = request.prompt_length - (first is None)
            self.cache.commit(lead)
        self._enqueue(lead)
        if first is not None:
            self._fork(lead, first)
        self._admit()

    def stop(self, request: Request, index: int) -> None:
        request.stopped.add(index)
        self._end([each for each in request.sequences if each.generated and each.index == index])

    def fail(self, request: Request, error: Error) -> None:
        """End the request with an error. Pinned blocks stay until `abort`: a peer may be reading them."""
        request.error = request.error or error
        self.changed.add(request)
        for sequence in request.sequences:
            sequence.runnable = False
        self._end([each for each in request.sequences if not (request.pinned and each.blocks)])

    def abort(self, request: Request) -> None:
        """Free all that the request holds, now or when the step in flight ends. It may be repeated."""
        request.pinned = False
        self._end(list(request.sequences))

    def lend(self, hashes: list[bytes]) -> list[int]:
        """Hold the longest prefix that is in the pool, until `release`."""
        blocks = self.allocator.match(hashes)
        self.allocator.share(blocks)
        return blocks

    def release(self, blocks: list[int]) -> None:
        self.allocator.release(blocks)
        self._admit()

    def prefetched(self, sequence: Sequence, count: int) -> None:
        """The tiers have stopped looking, and have the first `count` of the blocks that were asked for."""
        sequence.fetching = False
        sequence.fetched = range(sequence.fetched.start, sequence.fetched.start + count)
        if sequence.runnable or sequence.request.pinned:
            self._enqueue(sequence)
            self._admit()

    def loaded(self, sequence: Sequence, intact: bool) -> None:
        """Nothing writes the blocks any more. A step that counted on a failed load must then be rewound."""
        self.cache.loaded(sequence, intact)
        request = sequence.request
        request.cached_tokens = min(request.cached_tokens, sequence.computed)
        self.changed.add(request)
        self._end(list(self._leaving))

    def saved(self, blocks: list[int]) -> None:
        self.cache.copies -= 1
        self.release(blocks)

    def schedule(self) -> Step | None:
        """The next step. Decodes come first, so that prompts only get the budget that streams leave."""
        budget, size = self._config.token_budget, self._block_size
        sequences: list[Sequence] = []
        prompts: list[Sequence] = []
        for sequence in list(self._admitted):
            if not (sequence.runnable and sequence.blocks):  # reserved, or preempted a moment ago
                continue
            length = len(sequence.tokens)
            if length > len(sequence.blocks) * size and not self._grow(sequence, self._blocks_for(length)):
                continue
            if length - sequence.computed > 1:
                prompts.append(sequence)
            elif budget:
                sequence.busy = True
                sequences.append(sequence)
                budget -= 1

        step = Step(sequences, [1] * len(sequences), len(sequences), len(sequences))
        for sequence in prompts:
            if not budget:
                break
            left = len(sequence.tokens) - sequence.computed
            sequence.busy = True
            sequences.append(sequence)
            step.counts.append(min(left, budget))
            step.complete += left <= budget
            budget -= step.counts[-1]
        return step if sequences else None

    def uneventful(self, step: Step) -> int:
        """How often a step that was just scheduled can be finished, and come again with nothing else new."""
        if step.decodes < len(step.sequences) or not self._settled:
            return 0
        size = times = self._block_size
        for each in step.sequences:  # until one fills a block or draws its last token
            if not (generated := each.generated):
                return 0
            times = min(times, size - 1 - each.computed % size, each.request.max_tokens - generated - 1)
        return times

    def skip(self, step: Step, times: int, token: int) -> None:
        """Finish and schedule the step, at most `uneventful` times. All draw `token`, which stops none.

        No other call may have changed the scheduler since the step was scheduled.
        """
        for sequence in step.sequences if times else ():
            sequence.computed += times
            sequence.tokens += array(sequence.tokens.typecode, [token]) * times
            sequence.request.output += [Token(token, sequence.index)] * times
            self.changed.add(sequence.request)

    def finish(self, step: Step, samples: Iterable[Sample]) -> None:
        """Take a step's result: a sample for each choice of each complete sequence, in order."""
        for sequence, count in zip(step.sequences, step.counts, strict=True):
            sequence.computed += count
            sequence.busy = False
            if sequence.computed // self._block_size > sequence.committed:
                self.cache.commit(sequence)
        self._admit()  # choices that waited for this prompt share it before its owner can end
        drawn = iter(samples)
        for sequence in step.sequences[: step.complete]:
            if sequence.generated:
                self._append(sequence, next(drawn))
            else:
                self._begin(sequence, [next(drawn) for _ in sequence.choices])
        self._end(list(self._leaving))

    def abandon(self, step: Step, error: Error) -> None:
        """The step did not run to its end: fail the requests that were in it."""
        for request in {sequence.request for sequence in step.sequences if sequence.runnable}:
            self.fail(request, error)
        self.rewind(step)

    def rewind(self, step: Step) -> None:
        """Nothing that the step wrote counts, and its tokens will be scheduled again."""
        for sequence in step.sequences:
            sequence.busy = False
        self._end(list(self._leaving))

    @property
    def _unseated(self) -> int:
        return len(self._new) + len(self._waiting) + len(self._following)

    def _pending_tokens(self) -> int:
        """A prompt that is only reserved, for a load, is another node's work."""
        return sum(
            left
            for each in chain(self._new, self._waiting, self._following, self._admitted)
            if (each.runnable or each.request.prefill_only) and (left := len(each.tokens) - each.computed) > 1
        )

    def _append(self, sequence: Sequence, sample: Sample) -> None:
        if token := self._emit(sequence, sequence.index, sample):
            sequence.tokens.append(token.id)
            if token.finish_reason:
                self._retire(sequence)

    def _begin(self, lead: Sequence, samples: list[Sample]) -> None:
        fresh = [each for each in enumerate(samples) if each[0] not in lead.request.resumed]
        first = [token for each in fresh if (token := self._emit(lead, *each))]
        if lead.request.pinned:
            lead.runnable = False
        elif lead.runnable:
            self._fork(lead, first)

    def _emit(self, sequence: Sequence, index: int, sample: Sample) -> Token | None:
        request, (token_id, logprobs) = sequence.request, sample
        if token_id == NO_TOKEN:
            self.fail(request, EngineError("no token can be chosen: the logits are not finite"))
        if not sequence.runnable:
            return None
        token = Token(token_id, index, logprobs, request.finish_reason(token_id, sequence.generated + 1))
        request.output.append(token)
        self.changed.add(request)
        return token

    def _fork(self, lead: Sequence, first: list[Token]) -> None:
        """The prompt's sequence becomes the first choice that goes on. The others queue to share it."""
        request = lead.request
        said = {token.index: [token.id] for token in first if not token.finish_reason} | request.resumed
        going = sorted(said.keys() - request.stopped)
        if not going:
            self._retire(lead)
            return
        for index in reversed(going[1:]):
            fork = Sequence(request, lead.tokens + array("q", said[index]), index)
            fork.runnable, fork.hashes = True, list(lead.hashes)
            request.sequences.append(fork)
            self._queue(fork, first=bool(lead.blocks))
        lead.index = going[0]
        lead.tokens.extend(said[lead.index])

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence in self._new and not sequence.fetching:
            self._new.remove(sequence)
            self._queue(sequence, first=sequence.refetched)

    def _queue(self, sequence: Sequence, first: bool) -> None:
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=not first)

    def _admit(self) -> None:
        self._settled = True
        for sequence, (followed, block) in reversed(list(self._following.items())):
            if not followed.making(block):
                del self._following[sequence]
                self._queue(sequence, first=True)
        promised = None
        while self._waiting and self.rows.free:
            sequence = next(iter(self._waiting))
            shared = self._reusable(sequence)
            if shared is None:
                return
            if leader := self.cache.leader(sequence, len(shared), self._admitted):
                del self._waiting[sequence]
                self._following[sequence] = leader, len(shared)
                continue
            length = self._blocks_for(len(sequence.tokens))
            needed = length - len(shared) + self.allocator.unheld(shared)
            if needed > self.allocator.available:
                return
            if promised is None:
                promised = sum(self._growth(each, len(each.blocks)) for each in self._admitted)
            growth = self._growth(sequence, length)
            if self._admitted and needed + promised + growth > self.allocator.available:
                return
            del self._waiting[sequence]
            if len(shared) < sequence.fetched.start and not sequence.refetched:
                self._refetch(sequence)
            else:
                self._seat(sequence, shared, length)
                promised += growth

    def _refetch(self, sequence: Sequence) -> None:
        """Blocks that the pool had when the sequence came have been evicted since, so ask the tiers again."""
        sequence.refetched = True
        self._new.add(sequence)
        self.cache.prefetch(sequence)
        self._enqueue(sequence)

    def _seat(self, sequence: Sequence, shared: list[int], length: int) -> None:
        self._admitted[sequence] = None
        sequence.row = self.rows.take()
        self.cache.give(sequence, shared, length)
        request = sequence.request
        if request.pinned or not request.begun:
            self.changed.add(request)
        if not request.begun:
            request.begun, request.cached_tokens = True, min(sequence.computed, request.prompt_length)
            self._queries += request.prompt_length
            self._hits += request.cached_tokens

    def _reusable(self, sequence: Sequence) -> list[int] | None:
        """Whole blocks that already hold the start of the sequence; None if some soon will."""
        request = sequence.request
        whole = request.prompt_length // self._block_size
        cached = self.cache.match(sequence)
        siblings = [each for each in request.sequences if each.blocks]
        if len(cached) >= whole or not siblings:
            return cached
        return next((each.blocks[:whole] for each in siblings if each.committed >= whole), None)

    def _growth(self, sequence: Sequence, blocks: int) -> int:
        """The room to leave for a sequence that has this many blocks."""
        request = sequence.request
        most = self._blocks_for(request.kv_length) - blocks
        left = min(self._lookahead, most)
        if len(sequence.tokens) > request.prompt_length:
            return max(left, 0)
        resumed = sum(len(said) for index, said in request.resumed.items() if index not in request.stopped)
        choices = request.sampling.n - len(request.stopped)
        return min(left * choices + self._blocks_for(resumed), most * choices)

    def _grow(self, sequence: Sequence, length: int) -> bool:
        """Add blocks, at the cost of younger sequences. False if this one must wait or give way itself."""
        needed, self._settled = length - len(sequence.blocks), False
        while self.allocator.available < needed:
            if self.cache.copies:  # they end soon, and may free blocks
                return False
            victim = next(each for each in reversed(self._admitted) if not each.request.pinned)
            self._evict(victim)
            self._queue(victim, first=True)
            self._preemptions += 1
            if victim is sequence:
                return False
        sequence.blocks += self.allocator.allocate(needed)
        return True

    def _end(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.runnable = False
            if sequence.busy or sequence.loading:
                self._leaving[sequence] = None
            else:
                self._retire(sequence)
        self._admit()

    def _retire(self, sequence: Sequence) -> None:
        self.cache.retire(sequence)
        if sequence.blocks:
            self._evict(sequence)
        self._new.discard(sequence)
        self._waiting.pop(sequence, None)
        self._following.pop(sequence, None)
        self._leaving.pop(sequence, None)
        sequence.request.sequences.remove(sequence)
        self.changed.add(sequence.request)

    def _evict(self, sequence: Sequence) -> None:
        del self._admitted[sequence]
        self.allocator.release(sequence.blocks)
        self.rows.release(sequence.row)
        sequence.blocks = []
        sequence.computed = sequence.committed = sequence.uploaded = 0

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
