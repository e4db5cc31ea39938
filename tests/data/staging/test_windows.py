"""The window table, driven by simulated readers that behave as the first release's do."""

import random
import sys
from collections import deque

import numpy as np
import pytest

from pdmesh.data.staging.windows import LoadKey, StagedLease, WindowTable

LAYERS = 3


class Load:
    """It hears notices late, reads whatever the last one allows at any time, and reports late."""

    def __init__(self, staging, lease, reader, start=0, stop=None):
        self.staging, self.lease = staging, lease
        self.key = LoadKey(reader, str(len(staging.loads)))
        self.stop = len(lease.blocks) if stop is None else stop
        self.arrived = [start] * LAYERS
        self.notice = None
        self.notices, self.reports = deque(), deque()  # on their way
        self.rings = []  # the length of each that it has read from
        self.following = self.ended = False
        staging.loads.append(self)
        self.follow()

    def follow(self):
        self.following = True
        self.notice = None
        self.notices.clear()
        self.staging.do("follow", self.lease, self.key, min(self.arrived))

    def disconnect(self):
        """The owner sees the stream end. The load goes on with the notices that it has."""
        if self.following:
            self.following = False
            self.reports.clear()
            self.staging.do("unfollow", self.lease, self.key)

    def announce(self):
        window = self.following and self.lease.loads[self.key].window
        if window:
            self.notices.append((window.copied, window.ring))

    def hear(self):
        if self.notices:
            self.notice = self.notices.popleft()

    def check(self):
        """All that it may read now, or when it hears what is on its way, holds the right pages."""
        for ready, ring in filter(None, [self.notice, *self.notices]):
            for layer in range(LAYERS):
                for position in range(self.arrived[layer], min(ready[layer], self.stop)):
                    assert self.staging.pages[layer, ring[position % len(ring)]] == (self.lease, position)
                    assert self.lease.window_at(position).ring == ring  # which a TCP read is served from

    def read(self, most=sys.maxsize):
        if not self.notice:
            return
        ready, ring = self.notice
        before = min(self.arrived)
        self.arrived = [
            max(n, min(to, self.stop, n + most)) for n, to in zip(self.arrived, ready, strict=True)
        ]
        if min(self.arrived) > before:
            self.rings.append(len(ring))
            if len(ring) < len(self.lease.blocks) and self.following:
                self.reports.append(min(self.arrived))

    def report(self):
        if self.reports:
            self.staging.do("consume", self.lease, self.key, self.reports.popleft())

    def release(self):
        self.ended = True
        self.staging.do("consume", self.lease, self.key, len(self.lease.blocks))
        self.disconnect()

    def step(self):
        self.announce()
        while self.notices:
            self.hear()
        self.check()
        self.read()
        while self.reports:
            self.report()
        if min(self.arrived) >= self.stop:
            self.release()

    def finish(self):
        for _ in self.lease.blocks:
            if not self.ended:
                self.step()
        assert self.ended
        return self.rings


class Staging:
    def __init__(self, capacity):
        self.capacity = capacity
        self.table = WindowTable(capacity)
        self.pages = {}  # (layer, staging block): (lease, position)
        self.copied = 0
        self.loads = []

    def do(self, event, *arguments):
        getattr(self.table, event)(*arguments)
        while copy := self.table.next_copy(max_pages=16):
            lease, ring = copy.window.lease, copy.window.ring
            assert not lease.removed
            for layer in copy.layers:
                assert copy.positions.stop <= lease.written[layer]
                self.pages |= {(layer, ring[at % len(ring)]): (lease, at) for at in copy.positions}
                self.copied += len(copy.positions)
            self.table.filled(copy)

    def offer(self, length, *, ready=True, prefetch=True, readers=1):
        lease = StagedLease(np.arange(length), [0] * LAYERS, lambda: None, pytest.fail, prefetch, readers)
        if ready:
            self.mark(lease, LAYERS, length)
        return lease

    def mark(self, lease, layers, blocks):
        self.do("mark", lease, [max(n, blocks) for n in lease.written[:layers]] + lease.written[layers:])

    def load(self, lease, reader="healthy"):
        rings = Load(self, lease, reader).finish()
        self.do("remove", lease)
        return rings

    def check_blocks_add_up(self, leases):
        held = [window.reserve or window.ring for lease in leases for window in lease.windows]
        free = [*self.table._shared._by_start.values(), *self.table._free_reserves]
        assert sorted(block for run in held + free for block in run) == list(range(self.capacity))


@pytest.mark.parametrize("seed", range(60))
def test_any_order_of_events_keeps_what_may_be_read_and_lets_every_load_finish(seed):
    draw = random.Random(seed)
    staging, leases = Staging(draw.choice([1, 2, 3, 7, 20, 70])), []
    for _ in range(300):
        loads = [load for load in staging.loads if not load.ended and not load.lease.removed]
        for load in loads:
            load.check()
        staging.check_blocks_add_up(leases)
        chance = draw.random()
        if chance < 0.06 or not leases:
            options = {"ready": draw.random() < 0.5, "prefetch": seed % 4 > 0, "readers": draw.randint(1, 3)}
            leases.append(staging.offer(draw.choice([1, 2, 5, 12, 40, 90]), **options))
            continue
        lease = draw.choice(leases)
        length = len(lease.blocks)
        if chance < 0.08:
            leases.remove(lease)
            staging.do("remove", lease)
        elif chance < 0.2:
            staging.mark(lease, draw.randint(0, LAYERS), draw.randint(0, length))
        elif chance < 0.28 or not loads:
            start = draw.choice([0, 0, draw.randrange(length)])
            Load(
                staging, lease, draw.choice("abcd"), start, draw.choice([length, draw.randint(start, length)])
            )
        else:
            load = draw.choice(loads)
            reconnect = load.disconnect if load.following else load.follow
            steps = [load.announce, load.hear, lambda load=load: load.read(draw.randint(1, 9)), load.report]
            draw.choice([*steps * 3, *[load.step] * 4, reconnect, load.release])()

    for lease in leases:
        staging.mark(lease, LAYERS, len(lease.blocks))
    loads = [load for load in staging.loads if not load.ended and not load.lease.removed]
    for load in loads:
        if not load.following:
            load.follow()
    while loads:
        before = [load.arrived for load in loads]
        reports = any(load.reports for load in loads)
        for load in loads:
            load.step()
        assert reports or before != [load.arrived for load in loads] or any(load.ended for load in loads)
        loads = [load for load in loads if not load.ended]
    for lease in leases:
        staging.do("remove", lease)
    staging.check_blocks_add_up([])
    assert staging.table._shared.longest == staging.table.shared_blocks
    assert not any([staging.table._pins, staging.table._waiting, staging.table._evictable])


@pytest.mark.parametrize("order", [list, reversed])
def test_leases_that_nobody_reads_yet_shorten_no_window(order):
    staging = Staging(448)
    leases = [staging.offer(256) for _ in range(10)]
    assert [staging.load(lease) for lease in order(leases)] == [[256]] * 10
    assert staging.copied <= 11 * 256 * LAYERS


def test_loads_that_wait_for_the_engine_hold_no_reserve():
    staging = Staging(448)
    for number in range(100):
        lease = staging.offer(256, ready=False)
        Load(staging, lease, f"reader {number}").step()
        staging.mark(lease, number % LAYERS, 256)
    assert min(staging.load(staging.offer(252))) >= 14


@pytest.mark.parametrize(("readers", "loads_each"), [(12, 1), (6, 50)])
def test_stalled_readers_leave_a_reserve_to_another(readers, loads_each):
    staging = Staging(448)
    for reader in range(readers):
        for _ in range(loads_each):
            Load(staging, staging.offer(280), f"stalled {reader}")
    assert staging.load(staging.offer(252)) == [14] * 18


def test_a_slow_reader_gives_up_half_at_its_next_window():
    staging = Staging(448)
    slow = Load(staging, staging.offer(2000), "slow")
    fast = Load(staging, staging.offer(294), "fast")
    slow.step()
    assert fast.finish() == [14, 140, 140]


def test_readers_of_one_lease_share_its_copies_and_do_not_wait_for_each_other():
    staging = Staging(448)
    lease = staging.offer(256, readers=2)
    assert [Load(staging, lease, reader).finish() for reader in "ab"] == [[256], [256]]
    assert staging.copied == 256 * LAYERS
    staging.do("remove", lease)
    lease = staging.offer(1000, readers=2)
    stalled = Load(staging, lease, "a")
    assert sum(Load(staging, lease, "b").finish()) == 1000 == sum(stalled.finish())


@pytest.mark.parametrize("capacity", [16, 100_000])
@pytest.mark.parametrize("followed", [False, True])
def test_the_cost_of_a_lease_does_not_grow_with_how_many_are_open(capacity, followed):
    def lines_run(count):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += 1
            return trace if "pdmesh/data/staging" in frame.f_code.co_filename else None

        staging, tracer = Staging(capacity), sys.gettrace()
        sys.settrace(trace)
        try:
            leases = [staging.offer(1) for _ in range(count)]
            loads = [Load(staging, lease, "reader") for lease in leases] if followed else None
            for number, lease in enumerate(leases):
                (loads[number] if followed else Load(staging, lease, "reader")).finish()
                staging.do("remove", lease)
        finally:
            sys.settrace(tracer)
        return lines

    assert lines_run(400) < 4 * 1.1 * lines_run(100)
