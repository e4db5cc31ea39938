"""The engine's scheduler and requests, made cheap enough to plan hours of traffic in seconds."""

from array import array

from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.sequence import Request, Sequence, Step
from pdmesh.planner.traces import Entry
from pdmesh.request import Sampling, Token

SAMPLING = Sampling()


class SkippingScheduler(Scheduler):
    """A scheduler that can take a run of identical decode steps at once."""

    _grew = False  # blocks changed hands in the last `schedule`, so admission may now decide otherwise

    def schedule(self) -> Step | None:
        self._grew = False
        return super().schedule()

    def uneventful(self, step: Step) -> int:
        """How many times the step just scheduled can be finished and rescheduled with no other change.

        The run ends when a sequence fills a block or draws its last token.
        """
        if step.decodes < len(step.sequences) or self._grew:
            return 0
        block_size = self._block_size
        times = block_size
        for sequence in step.sequences:
            generated = sequence.generated
            if not generated:
                return 0
            left_in_block = block_size - 1 - sequence.computed % block_size
            times = min(times, left_in_block, sequence.request.max_tokens - generated - 1)
        return times

    def skip(self, step: Step, times: int, token: int) -> None:
        """Finish and reschedule the step, at most `uneventful` times. All draw `token`, which stops none.

        No other call may have changed the scheduler since the step was scheduled.
        """
        if not times:
            return
        for sequence in step.sequences:
            sequence.computed += times
            sequence.tokens += array(sequence.tokens.typecode, [token]) * times
            sequence.request.output += [Token(token, sequence.index)] * times
            self.changed.add(sequence.request)

    def _grow(self, sequence: Sequence, length: int) -> bool:
        self._grew = True
        return super()._grow(sequence, length)


class PlaceholderSequence(Sequence):
    """A sequence whose tokens are only counted, a byte each, and whose block hashes are known beforehand."""

    def __init__(self, request: Request, length: int, hashes: list[bytes]) -> None:
        super().__init__(request, array("b", [0]) * length)
        self.hashes = hashes

    def update_hashes(self, block_size: int) -> None:
        pass

    def token_ids(self, start: int, end: int) -> list[int]:
        return []


def request_for(entry: Entry, hashes: list[bytes], *, prefill_only: bool) -> Request:
    """A request of the entry's lengths. It is made with an empty prompt, which a placeholder replaces."""
    request = Request((), SAMPLING, max_tokens=entry.output_length, prefill_only=prefill_only)
    request.prompt_length = entry.input_length
    request.kv_length += entry.input_length
    request.sequences = [PlaceholderSequence(request, entry.input_length, hashes)]
    return request
