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
    """A request on one node, and the task that waits for it."""

    request: Request
    task: Task
    number: int  # in order of arrival here
    stream: Stream | None = None  # takes its tokens, once it runs
    # Called as a step starts, with the tokens that will be computed when it ends, and the time of that.
    on_chunk: Callable[[int, float], None] | None = None


def check_fits(request: Request, config: Config, costs: Costs) -> None:
    """Refuse what the engine would, in the same words for every request, so that they can be counted."""
    assert config.cache.blocks
    longest = config.model.max_length or costs.max_length
    if request.prompt_length + (0 if request.prefill_only else request.max_tokens) > longest:
        raise InvalidRequest(f"it is longer than the model's {longest:,} tokens (model.max_length)")
    capacity = config.cache.blocks * config.cache.block_size
    if request.kv_length > capacity:
        raise InvalidRequest(f"it can never fit in a pool of {capacity:,} tokens (cache.blocks)")


class VirtualNode:
    """A scheduler, a network port and a cost model on the virtual clock.

    A run of uneventful decode steps is one event. If a caller comes meanwhile, the run is cut short.
    """

    def __init__(self, role: NodeRole, config: Config, costs: Costs, clock: Clock) -> None:
        assert config.cache.blocks
        self.role = role
        self.scheduler = SkippingScheduler(config.scheduler, config.cache.blocks, config.cache.block_size)
        self.sending = PortQueue()
        self.receiving = PortQueue()
        self.busy = 0.0  # seconds
        self.stats_changed = False  # for the next heartbeat
        self._config = config
        self._costs = costs
        self._clock = clock
        self._jobs: dict[Request, VirtualJob] = {}
        self._submitted = 0
        self._step: Step | None = None
        # The current run of steps.
        self._began = 0.0
        self._seconds = 0.0  # of its first step
        self._rise = 0.0  # what each further step adds to that
        self._repeats = 0  # how many steps follow the first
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
        """The scheduler, brought up to the present so that a caller can change it."""
        if self._repeats:
            elapsed_steps = bisect_right(range(1, self._repeats + 1), self._clock.now, key=self._time_after)
            self._skip(elapsed_steps)
        yield self.scheduler
        self._advance()

    def _time_after(self, steps: int) -> float:
        """When so many steps of the run will have ended."""
        return self._began + steps * (self._seconds + self._rise * (steps - 1) / 2)

    def _skip(self, times: int) -> None:
        """Take so many steps of the run at once, and make the next its last."""
        assert self._step
        if times:
            self.scheduler.skip(self._step, times, TOKEN)
            first, last = self._time_after(1), self._time_after(times)
            for sequence in self._step.sequences:
                stream = self._jobs[sequence.request].stream
                assert stream
                sequence.request.output.clear()
                stream.add(first)
                if times > 1:
                    stream.add(last, times - 1)
        if times < self._repeats:
            self._end_at(self._time_after(times + 1))
        self._repeats = 0

    def _end_at(self, when: float) -> None:
        self._ends = when
        self._clock.at(when, self._finish)

    def _finish(self) -> None:
        step = self._step
        if not step or self._clock.now < self._ends:  # the end of a run that was cut short
            return
        self._skip(self._repeats)
        self.scheduler.meter.end(self._clock.now)
        self.scheduler.finish(step, [SAMPLE] * step.complete)
        self.busy += self._ends - self._began
        self._step = None
        self._advance()

    def _advance(self) -> None:
        """Start a step unless one is running, and wake the callers whose requests have changed."""
        scheduler = self.scheduler
        now = self._clock.now
        woken = []
        self.stats_changed = True
        if not self._step and (step := scheduler.schedule()):
            self._start(step)
        for request in scheduler.changed:
            job = self._jobs.get(request)
            if not job:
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
        self._step = step
        self._began = self._clock.now
        self.scheduler.meter.begin(step.prompt_tokens, self._began)
        self._seconds = self._costs.step(step)
        self._rise = self._costs.rise(step)
        self._repeats = self.scheduler.uneventful(step)
        self._end_at(self._time_after(self._repeats + 1))
        if self.role == "prefill":
            for sequence, count in zip(step.sequences, step.counts, strict=True):
                if on_chunk := self._jobs[sequence.request].on_chunk:
                    on_chunk(sequence.computed + count, self._ends)
