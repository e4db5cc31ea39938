"""Vectored calls on real sockets: what a short message does, and when a sender turns to copying."""

import contextlib
import itertools
import socket
import struct
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pdmesh.data import iovec
from pdmesh.data.pipes import PIPE_BYTES, PipePool

PIECES = 4 * iovec.IOV_MAX + 7


class Scattered:
    """Pieces of a buffer in random order, with a gap after each."""

    def __init__(self, piece, seed):
        random = np.random.default_rng(seed)
        self.buffer = random.integers(256, size=(PIECES, 2, piece), dtype=np.uint8)
        self.order = random.permutation(PIECES)
        self.gaps = self.buffer[:, 1].tobytes()

    def runs(self):
        lengths = np.full(PIECES, self.buffer.shape[-1])
        return np.stack([self.buffer.ctypes.data + 2 * lengths * self.order, lengths], axis=1)

    def stream(self):
        assert self.buffer[:, 1].tobytes() == self.gaps
        return self.buffer[self.order, 0].tobytes()


@pytest.fixture
def connection():
    with socket.create_server(("127.0.0.1", 0)) as server:
        sending = socket.create_connection(server.getsockname())
        receiving, _ = server.accept()
    with sending, receiving:
        yield sending, receiving


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def count(name, call):
        monkeypatch.setattr(iovec, name, lambda *arguments: counts.update([name]) or call(*arguments))

    for name in ("_vmsplice", "_sendmsg", "_sendmmsg", "_recvmsg", "_recvmmsg"):
        count(name, getattr(iovec, name))
    return counts


def transfer(sender, receiving):
    source, destination = Scattered(1024, 1), Scattered(1024, 2)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(iovec.receive, receiving, destination.runs())
        sender.send(source.runs())
        received.result()
    assert destination.stream() == source.stream()


def test_a_copy_of_thousands_of_pieces_is_one_call_at_each_end(connection, calls):
    sending, receiving = connection
    transfer(iovec.Sender(sending, None), receiving)
    assert calls == {"_sendmmsg": 1, "_recvmmsg": 1}


def test_a_sender_that_waits_for_the_gil_copies_for_a_while(connection, calls):
    sending, receiving = connection
    now, wait = 0.0, 0.005

    def clock():
        nonlocal now
        now += wait
        return now

    with contextlib.closing(PipePool()) as pipes:
        sender = iovec.Sender(sending, pipes, clock)
        transfer(sender, receiving)
        assert calls == {"_vmsplice": 2, "_sendmmsg": 1, "_recvmmsg": 1}
        transfer(sender, receiving)
        assert calls == {"_vmsplice": 2, "_sendmmsg": 2, "_recvmmsg": 2}
        now, wait = now + iovec.COPY_SECONDS, 0.0
        calls.clear()
        transfer(sender, receiving)
        assert calls["_vmsplice"] > PIECES * 1024 // PIPE_BYTES


@pytest.mark.parametrize("cuts", [(5,), (3072, 1), (100, 3072, 2999), (3072, 3072, 3071), (1, 1, 1, 1)])
def test_bytes_that_follow_a_short_message_end_up_where_they_belong(connection, monkeypatch, cuts):
    """Each message is a real receive, which is cut short by its timeout as it would be by a signal."""
    sending, receiving = connection
    receiving.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 10_000))
    stream, destination = Scattered(3, 1).stream(), Scattered(3, 2)
    recvmmsg = iovec._recvmmsg

    def cut_short(fd, messages, count, flags, timeout):
        monkeypatch.setattr(iovec, "_recvmmsg", recvmmsg)
        bounds = itertools.pairwise(itertools.accumulate(cuts, initial=0))
        for message, (start, stop) in zip(messages, bounds, strict=False):
            sending.sendall(stream[start:stop])
            assert recvmmsg(fd, iovec.ctypes.byref(message), 1, flags, timeout) == 1
        sending.sendall(stream[sum(cuts) :])
        return len(cuts)

    monkeypatch.setattr(iovec, "_recvmmsg", cut_short)
    iovec.receive(receiving, destination.runs())
    assert destination.stream() == stream


def test_a_stream_that_ends_or_falls_silent_between_messages_is_an_error(connection):
    pieces = Scattered(3, 1)
    sending, receiving = connection
    receiving.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 1000))
    sending.sendall(bytes(4000))
    with pytest.raises(BlockingIOError):
        iovec.receive(receiving, pieces.runs())
    sending.sendall(bytes(4000))
    sending.shutdown(socket.SHUT_WR)
    with pytest.raises(ConnectionError):
        iovec.receive(receiving, pieces.runs())


def test_a_system_that_sends_on_after_a_short_message_ends_the_connection(connection, monkeypatch):
    pieces = Scattered(3, 1)

    def leave_a_gap(fd, messages, count, flags):
        messages[0].moved = messages[1].moved = 5
        return 2

    monkeypatch.setattr(iovec, "_sendmmsg", leave_a_gap)
    with pytest.raises(OSError, match="left a gap"):
        iovec.Sender(connection[0], None).send(pieces.runs())


def test_a_brief_message_waits_for_room_in_a_full_socket(connection):
    sending, receiving = connection
    sent = 0
    with contextlib.suppress(BlockingIOError):
        while True:
            sent += sending.send(bytes(1 << 16), socket.MSG_DONTWAIT)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(iovec.send_brief, sending, b"last")
        assert receiving.recv(sent + 4, socket.MSG_WAITALL).endswith(b"\0last")
