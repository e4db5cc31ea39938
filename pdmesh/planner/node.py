"""A node in virtual time: the production scheduler, and a cost in place of each forward pass."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pdmesh.config import Config
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.sequence import Request, Sample, Step
from pdmesh.errors import InvalidRequest
from pdmesh.mesh.protocol.messages import NodeRole
from pdmesh.planner.clock import Clock, Task
from pdmesh.planner.costs import Costs
from pdmesh.planner.link import PortQueue
from pdmesh.planner.scheduler import SkippingScheduler
from pdmesh.planner.stream import Stream

TOKEN = 0
SAMPLE: Sample = (TOKEN, None)


@dataclass(eq=False, slots=True)
class VirtualJob:
    """A request on one node, and who hears of it."""

    request: Request
    task: Task
    number: int  # in order of arrival here
    stream: Stream | None = None  # takes its tokens, once it runs
    on_chunk: Callable[[int, float], None] | None = None  # as a step starts: its tokens by then, and its end


def check_fits(request: Request, config: Config, costs: Costs) -> None:
    """The engine's refusals, in words that are the same for every request, so that they can be counted."""
    assert config.cache.blocks
    longest = config.model.max_length or costs.max_length
    if request.prompt_length + request.max_tokens > longest:
        raise InvalidRequest(f"it is longer than the model's {longest:,} tokens (model.max_length)")
    if request.kv_length > (capacity := config.cache.blocks * config.cache.block_size):
        raise InvalidRequest(f"it can never fit in a pool of {capacity:,} tokens (cache.blocks)")


class VirtualNode:
    """A run of uneventful decode steps is one event. If a caller comes meanwhile, the run is cut short."""

    def __init__(self, role: NodeRole, config: Config, costs: Costs, clock: Clock) -> None:
        assert config.cache.blocks
        self.role = role
        self.scheduler = SkippingScheduler(config.scheduler, config.cache.blocks, config.cache.block_size)
        self.sending, self.receiving = PortQueue(), PortQueue()
        self.busy = 0.0  # seconds
        self.has_news = False  # for the next heartbeat
        self._config = config
        self._costs = costs
        self._clock = clock
        self._jobs: dict[Request, VirtualJob] = {}
        self._submitted = 0
        self._step: Step | None = None
        # The run: when it began, its first step's time, what each further one adds, and how many follow.
        self._began = self._seconds = self._rise = 0.0
        self._repeats = 0
        self._ends = 0.0

    def submit(self, request: Request, task: Task) -> VirtualJob:
        """Raises InvalidRequest or Overloaded."""
        check_fits(request, self._config, self._costs)
        with self.changing() as scheduler:
            scheduler.add(request)
        self._submitted += 1
        job = self._jobs[request] = VirtualJob(request, task, self._submitted)
        return job

    def close(self, job: VirtualJob) -> None:
        del self._jobs[job.request]
        if job.request.sequences:
            with self.changing() as scheduler:
                scheduler.abort(job.request)

    @contextmanager
    def changing(self) -> Iterator[Scheduler]:
        if self._repeats:
            self._skip(bisect_right(range(1, self._repeats + 1), self._clock.now, key=self._after))
        yield self.scheduler
        self._go_on()

    def _after(self, steps: int) -> float:
        return self._began + steps * (self._seconds + self._rise * (steps - 1) / 2)

    def _skip(self, times: int) -> None:
        """So many steps of the run are over, and the next is its last."""
        assert self._step
        if times:
            self.scheduler.skip(self._step, times, TOKEN)
            first, last = self._after(1), self._after(times)
            for sequence in self._step.sequences:
                stream = self._jobs[sequence.request].stream
                assert stream
                sequence.request.output.clear()
                stream.add(first)
                if times > 1:
                    stream.add(last, times - 1)
        if times < self._repeats:
            self._end_at(self._after(times + 1))
        self._repeats = 0

    def _end_at(self, when: float) -> None:
        self._ends = when
        self._clock.at(when, self._finish)

    def _finish(self) -> None:
        step = self._step
        if not step or self._clock.now < self._ends:  # the end of a run that was cut short
            return
        self._skip(self._repeats)
        self.scheduler.finish(step, [SAMPLE] * step.complete)
        self.busy += self._ends - self._began
        self._step = None
        self._go_on()

    def _go_on(self) -> None:
        """Start a step unless one is running, and tell callers their news."""
        scheduler, now, woken = self.scheduler, self._clock.now, []
        self.has_news = True
        if not self._step and (step := scheduler.schedule()):
            self._start(step)
        for request in scheduler.changed:
            if not (job := self._jobs.get(request)):
                continue
            if job.stream and request.output:
                request.output.clear()
                job.stream.add(now)
                if request.sequences and job.stream.tokens > 1:
                    continue
            woken.append(job)
        scheduler.changed.clear()
        for job in sorted(woken, key=lambda job: job.number):  # a set's order differs from run to run
            job.task.wake()

    def _start(self, step: Step) -> None:
        self._step, self._began = step, self._clock.now
        self._seconds, self._rise = self._costs.step(step), self._costs.rise(step)
        self._repeats = self.scheduler.uneventful(step)
        self._end_at(self._after(self._repeats + 1))
        if self.role == "prefill":
            for sequence, count in zip(step.sequences, step.counts, strict=True):
                if on_chunk := self._jobs[sequence.request].on_chunk:
                    on_chunk(sequence.computed + count, self._ends)
