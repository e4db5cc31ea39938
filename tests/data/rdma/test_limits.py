"""The limits that hardware enforces and Soft-RoCE does not, and the requests that a read becomes."""

import ctypes
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from pdmesh import KVPool, ProtocolError, Unavailable
from pdmesh.data.pool import memory_of
from pdmesh.data.rdma.handshake import (
    PathReply,
    QueuePairInfo,
    RdmaHandshakeReply,
    RdmaHandshakeRequest,
    RegisteredRegion,
    negotiate,
    validate_reply,
    validate_request,
)
from pdmesh.data.rdma.posting import KeyedRequests, post_extended
from pdmesh.data.rdma.requests import BatchLimit, RequestPlanner, Segment, Windows, batches
from pdmesh.data.slots import TABLE_BYTES
from tests.data.conformance import Ends
from tests.pools import LAYOUT, filled, rearranged, same, untouched

END = QueuePairInfo("RoCE v2", "10.0.0.1", lid=0, qpn=17, psn=5, mtu=4096, max_message=2**30, max_reads=16)
WINDOW = RegisteredRegion(address=4096, length=4096, iova=4096, key=7)


def test_both_ends_agree_on_the_lesser_of_each_limit():
    other = replace(END, mtu=1024, max_message=2**31, max_reads=4)
    assert negotiate(END, other) == negotiate(other, END) == (1024, 2**30, 4)


@pytest.mark.parametrize(
    "change", [{"link_layer": "InfiniBand"}, {"link_layer": "RoCE v1"}, {"address": "fd00::1"}]
)
def test_ends_on_unlike_networks_are_unavailable(change):
    with pytest.raises(Unavailable, match=r"RoCE v2 at 10\.0\.0\.1 cannot reach"):
        negotiate(END, replace(END, **change))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("address", "host"), ("address", "fe80::1%eth0"), ("lid", -1), ("qpn", 1), ("psn", 2**24)],
        *[("mtu", 1500), ("max_message", 0), ("max_reads", 0)],
        *[("more_qpns", (18, 2**24)), ("more_qpns", (18,) * 8)],
    ],
)
def test_a_senseless_end_is_refused(field, value):
    bad = replace(END, **{field: value})
    validate_request(RdmaHandshakeRequest(END, (END,) * 16))
    for request in RdmaHandshakeRequest(bad), RdmaHandshakeRequest(END, (END, bad)):
        with pytest.raises(ProtocolError):
            validate_request(request)


def test_a_reader_cannot_ask_for_any_number_of_ports():
    with pytest.raises(ProtocolError, match="number of ports"):
        validate_request(RdmaHandshakeRequest(END, (END,) * 17))


def test_a_senseless_answer_is_refused():
    geometry = memory_of(KVPool(LAYOUT, 1)).geometry
    reply = RdmaHandshakeReply(END, geometry, (WINDOW,), WINDOW, bytes(16))
    path = PathReply(END, (WINDOW,), WINDOW, replace(WINDOW, length=TABLE_BYTES))
    validate_reply(reply, 2)
    validate_reply(replace(reply, paths=(path, path)), 2)
    for change in [
        {"end": replace(END, mtu=1500)},
        {"paths": (path,)},
        {"paths": (path, replace(path, end=replace(END, qpn=0)))},
        {"paths": (path, replace(path, windows=(replace(WINDOW, length=1),)))},
        *(
            {"paths": (path, replace(path, slots=slots))}
            for slots in [None, WINDOW, replace(path.slots, key=-1)]
        ),
        {"token": b""},
        {"windows": ()},
        {"windows": (replace(WINDOW, key=2**32),)},
        {"proof": replace(WINDOW, iova=2**64 - 1)},
        *({"geometry": replace(geometry, bases=bases)} for bases in [(), ((1, 2), (3,)), ((1, 2**63),)]),
        {"geometry": replace(geometry, block_stride=-1)},
        {"more_geometries": (geometry, replace(geometry, block_stride=-1))},
    ]:
        with pytest.raises(ProtocolError):
            validate_reply(replace(reply, **change), 2)


def windows(*pools, cuts=()):
    """The pools' regions. The first is cut at these offsets, as if each part were an allocation."""
    first, *more = (region for pool in pools for region in memory_of(pool).regions)
    edges = [first.address + cut for cut in (0, *cuts, first.length)]
    ranges = [*((start, stop - start) for start, stop in pairwise(edges)), *(region[:2] for region in more)]
    return [RegisteredRegion(address, length, address, 0) for address, length in ranges]


def planned(ends, read, theirs, ours, max_message=2**31):
    """Carry out the plan as a NIC would, which refuses a request that leaves its window."""
    planner = RequestPlanner(
        [memory_of(ends.source).geometry], Windows(theirs), Windows(ours), BatchLimit(7, 1 << 20, max_message)
    )
    for batch in planner.plan(read):
        assert 0 < batch.length == sum(segment.requests.shape[1] for segment in batch.segments) <= 7
        for segment in batch.segments:
            for remote, local, length in segment.requests.T.tolist():
                assert 0 < length <= max_message
                for address, window in (remote, theirs[segment.theirs]), (local, ours[segment.ours]):
                    assert window.address <= address <= window.address + window.length - length
                ctypes.memmove(local, remote, length)


@pytest.mark.parametrize("max_message", [1000, 2**31])
def test_requests_move_the_right_bytes_in_the_right_windows_and_none_is_too_long(max_message):
    source = rearranged(filled(), ["block", "head", "kv", "token", "dim"])  # a region for each layer
    ends = Ends(source, KVPool(LAYOUT, 8), [9, 10, 3])
    theirs, ours = windows(source)[::-1], windows(ends.destination)
    planned(ends, ends.read([4, 5, 1]), theirs, ours, max_message)
    assert same(source, [9, 10, 3], ends.destination, [4, 5, 1])
    assert untouched(ends.destination, apart_from=[4, 5, 1])
    with pytest.raises(ProtocolError, match="no such pages"):
        planned(ends, ends.read([4], layers=range(4)), theirs, ours)


@pytest.mark.parametrize(("their_cuts", "our_cuts"), [([5000], []), ([], [1, 2]), ([100, 9000], [100, 7000])])
def test_no_request_spans_two_registrations_that_touch(their_cuts, our_cuts):
    ends = Ends(filled(blocks=8), KVPool(LAYOUT, 8), range(8))  # the whole pool is one run
    theirs, ours = windows(ends.source, cuts=their_cuts), windows(ends.destination, cuts=our_cuts)
    planned(ends, ends.read(range(8)), theirs, ours)
    assert same(ends.source, range(8), ends.destination, range(8))


@pytest.mark.parametrize("block", [-1, 8, 2**50])
@pytest.mark.parametrize("missing", [None, 0, 1, 2])
def test_a_read_that_leaves_the_windows_is_refused_whole(block, missing):
    ends = Ends(filled(blocks=8), KVPool(LAYOUT, 8), range(8) if missing is not None else [0, block])
    theirs = windows(ends.source, cuts=[100, 200])
    if missing is not None:
        del theirs[missing]
    with pytest.raises(ProtocolError, match="outside"):
        planned(ends, ends.read(range(len(ends.blocks))), theirs, windows(ends.destination))
    assert untouched(ends.destination)


def pieces(count, length):
    return Segment(0, 0, np.array([(at, at, length) for at in range(count)]).T)


def test_batches_are_bounded_in_requests_and_in_bytes_and_filled_from_several_segments():
    packed = batches([pieces(4, 10), pieces(3, 1)], BatchLimit(3, 100, 100))
    assert [(len(batch.segments), batch.length, batch.nbytes) for batch in packed] == [
        (1, 3, 30),
        (2, 3, 12),
        (1, 1, 1),
    ]
    assert [batch.length for batch in batches([pieces(3, 50), pieces(2, 50)], BatchLimit(3, 100, 100))] == [
        2,
        2,
        1,
    ]


def test_only_the_last_request_of_a_batch_is_signalled_and_fenced():
    seen, sge = [], SimpleNamespace()
    qp = SimpleNamespace(wr_start=list, wr_complete=list)
    qp.wr_rdma_read = lambda rkey, remote: seen.append([qp.wr_id, qp.wr_flags, rkey, remote])
    qp.wr_set_sge = lambda sge: seen[-1].extend([sge.lkey, sge.addr, sge.length])
    batch = [KeyedRequests(1, 2, [10, 11], [20, 21], [30, 31]), KeyedRequests(3, 4, [12], [22], [32])]
    post_extended(qp, sge, batch, tag=9, flags=1)
    assert seen == [[0, 0, 1, 10, 2, 20, 30], [0, 0, 1, 11, 2, 21, 31], [9, 3, 3, 12, 4, 22, 32]]
