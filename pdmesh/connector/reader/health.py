"""The health of the link to one owner: whether it is down, and how fast it is.

It does no I/O, and is given its clock.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator

from pdmesh.backoff import Backoff

FIRST_PROBE_SECONDS = 0.25
MAX_PROBE_SECONDS = 4.0  # between two probes
MAX_HOLD_SECONDS = 60.0  # before the first probe of a link that keeps going down again

MIN_BURST_BYTES = 1 << 20  # a shorter burst of reads measures round trips, not the rate
MIN_MEASURED_BYTES = 4 << 20  # a rate needs this much behind it, so that one hiccup makes none
HALF_LIFE_SECONDS = 5.0  # of a measurement's weight
STALE_SECONDS = 30.0  # a rate that keeps loads off a link is put to the test so often


class RateMeter:
    """A link's rate: the bytes that were read, over the time during which at least one read was on it.

    A read is posted only once its pages are ready, so waiting for a prefill never counts.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.bytes_per_second: float | None = None
        self._measured_at = -math.inf
        self._tested_at = -math.inf
        self._clock = clock
        self._reads = 0
        self._burst_began = 0.0
        self._burst_bytes = 0.0  # NaN once a read of the burst has failed: what that one moved is unknown
        self._burst_cancelled = False  # it counts a cancelled read in full, so it only bounds the rate
        self._bytes = 0.0  # these two are sums over the bursts, which fade with age
        self._seconds = 0.0
        self._summed_at = 0.0

    @contextlib.contextmanager
    def reading(self, nbytes: int) -> Iterator[None]:
        """Time the read inside the block."""
        if not self._reads:
            self._burst_began = self._clock()
        self._reads += 1
        try:
            yield
        except asyncio.CancelledError:
            self._burst_cancelled = True
            raise
        except BaseException:
            self._burst_bytes = math.nan
            raise
        finally:
            self._reads -= 1
            self._burst_bytes += nbytes
            now = self._clock()
            if not self._reads or now - self._burst_began > HALF_LIFE_SECONDS:  # a busy link is never idle
                self._end_burst(now)

    def estimate(self) -> float:
        """The rate; before there is one, that of the reads that have just arrived; or else zero."""
        if self.bytes_per_second:
            return self.bytes_per_second
        seconds = self._clock() - self._burst_began
        return (
            self._burst_bytes / seconds
            if self._burst_bytes > 0 and seconds and not self._burst_cancelled
            else 0.0
        )

    def take_trial(self) -> bool:
        """Whether the rate is stale, and the caller is the one load that should measure it again."""
        now = self._clock()
        if now - max(self._measured_at, self._tested_at) < STALE_SECONDS:
            return False
        self._tested_at = now
        return True

    def _end_burst(self, now: float) -> None:
        # On a link so slow that loads give up, every burst has a cancelled read. So a long one must count.
        if self._burst_cancelled and now - self._burst_began <= HALF_LIFE_SECONDS:
            self._burst_bytes = 0
        # Even a burst that is too short to give a rate can disprove a stale one.
        expected_bytes = (self.bytes_per_second or 0) * (now - self._burst_began)
        if now - self._measured_at >= STALE_SECONDS and self._burst_bytes > 4 * expected_bytes:
            self.bytes_per_second = None
        if self._burst_bytes >= MIN_BURST_BYTES:
            fade = 0.5 ** ((now - self._summed_at) / HALF_LIFE_SECONDS) if self._bytes else 0.0
            self._bytes = fade * self._bytes + self._burst_bytes
            self._seconds = fade * self._seconds + now - self._burst_began
            self._summed_at = now
            if self._bytes >= MIN_MEASURED_BYTES and self._seconds:
                self.bytes_per_second = self._bytes / self._seconds
                self._measured_at = now
        self._burst_began = now
        self._burst_bytes = 0
        self._burst_cancelled = False


class LinkHealth:
    """Whether loads may use the link to one life of an owner, and if not, when to probe it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.epoch = ""  # the owner's, once it has said hello
        self.why_down = ""
        self.probe_at = 0.0
        self.rate = RateMeter(clock)
        self._clock = clock
        self._probes = Backoff(FIRST_PROBE_SECONDS, MAX_PROBE_SECONDS)
        # A probe only connects. A path that loses large packets passes it, and so must be held down longer.
        self._holds = Backoff(FIRST_PROBE_SECONDS, MAX_HOLD_SECONDS)

    def went_down(self, reason: str) -> None:
        if not self.why_down:
            self._probes.reset()
            self.probe_at = self._clock() + self._holds.next()
        self.why_down = reason

    def probe_failed(self) -> None:
        self.probe_at = self._clock() + self._probes.next()

    def healed(self) -> None:
        self.why_down = ""
        self.rate = RateMeter(self._clock)  # the old one may have timed reads that waited out the outage

    def load_succeeded(self) -> None:
        self._holds.reset()
