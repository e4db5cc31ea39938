"""Vectored system calls on raw addresses. ctypes releases the GIL, and no payload passes through Python.

Beside a thread that is busy in Python, each return from a call waits 5 ms for the GIL. So a whole read goes
into one call wherever the kernel has one that takes it.
"""

import bisect
import contextlib
import ctypes
import errno
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from ctypes import c_char_p, c_int, c_size_t, c_ssize_t, c_uint, c_ulong, c_void_p
from typing import TypeVar

import numpy as np

from pdmesh.data.pipes import Pipe, PipePool
from pdmesh.data.plan import Runs, total_bytes

T = TypeVar("T")
PATIENCE = 10  # receive timeouts in one silence
IOV_MAX = 1024  # runs in one message, and messages in one call
IOVEC_BYTES = 16
STALL_MICROSECONDS = 20_000  # a sender whose socket stays full this long gives up its pipe
MIN_SPLICE_RATE = 1e9  # bytes a second; any slower, and a copy costs less than the returns to Python
MAX_SPLICE_LAG = 0.008  # seconds behind that rate, at which a sender turns to copying
MAX_UNSENT_BYTES = 512 << 10  # a copy runs no further ahead of the network, so it stays in the CPU's cache
COPY_SECONDS = 1.0  # before it tries to splice again

_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # conda builds Python on headers that lack it
_IOVEC = struct.Struct("QQ")
_libc = ctypes.CDLL(None, use_errno=True)
_libc_with_gil = ctypes.PyDLL(None, use_errno=True)  # for calls that are short and cannot block


class _MsgHdr(ctypes.Structure):
    """struct msghdr. Where macOS has narrower fields, little-endian order and zeros make it the same."""

    _fields_ = (
        ("name", c_void_p),
        ("name_length", c_uint),
        ("vector", c_void_p),
        ("count", c_size_t),
        ("control", c_void_p),
        ("control_length", c_size_t),
        ("flags", c_int),
    )


class _MMsgHdr(ctypes.Structure):
    """struct mmsghdr: one message of a call that takes many, and how much of it was moved."""

    _fields_ = (("header", _MsgHdr), ("moved", c_uint))


def _bind(
    name: str, *argtypes: type, result: type = c_ssize_t, library: ctypes.CDLL = _libc
) -> Callable[..., int]:
    """The libc function, raising OSError. Where the system has none, that is ENOSYS."""
    function = getattr(library, name, None)
    if function:
        function.argtypes = argtypes
        function.restype = result

    def call(*arguments: object) -> int:
        if not function:
            raise OSError(errno.ENOSYS, f"this system has no {name}")
        while True:
            returned: int = function(*arguments)
            if returned >= 0:
                return returned
            code = ctypes.get_errno()
            if code != errno.EINTR:
                raise OSError(code, os.strerror(code))

    return call


_recvmsg = _bind("recvmsg", c_int, c_void_p, c_int)
_sendmsg = _bind("sendmsg", c_int, c_void_p, c_int)
_recvmmsg = _bind("recvmmsg", c_int, c_void_p, c_uint, c_int, c_void_p, result=c_int)
_sendmmsg = _bind("sendmmsg", c_int, c_void_p, c_uint, c_int, result=c_int)
_send_with_gil = _bind("send", c_int, c_char_p, c_size_t, c_int, library=_libc_with_gil)
_vmsplice = _bind("vmsplice", c_int, c_void_p, c_size_t, c_uint)
_process_vm_readv = _bind("process_vm_readv", c_int, c_void_p, c_ulong, c_void_p, c_ulong, c_ulong)
_memmove_with_gil = ctypes.PYFUNCTYPE(c_void_p, c_void_p, c_char_p, c_size_t)(("memmove", _libc))
MAX_CALL_RUNS = IOV_MAX * IOV_MAX if hasattr(_libc, "recvmmsg") else IOV_MAX


def _transfer_all(runs: Runs, move: Callable[[Runs], int]) -> None:
    """Call `move` on what is left of `runs`, until it has moved every byte. `runs` is used up."""
    total = total_bytes(runs)
    ends = None
    done = 0  # bytes
    first = 0  # the first run that is not finished
    while True:
        moved = move(runs[first : first + MAX_CALL_RUNS])
        if not moved:
            raise ConnectionError("the peer closed the connection")
        done += moved
        if done == total:
            return
        ends = ends or runs[:, 1].cumsum().data
        first = bisect.bisect_right(ends, done)
        # Trim that run to its remainder.
        left = ends[first] - done
        runs[first, 0] += runs[first, 1] - left
        runs[first, 1] = left


def _in_messages(runs: Runs, call: Callable[[object, int], int]) -> list[int]:
    """Cut `runs` into messages for `call(messages, count)`. Returns the bytes moved of each that it began."""
    vector, firsts = runs.ctypes.data, range(0, len(runs), IOV_MAX)
    messages = (_MMsgHdr * len(firsts))()
    for message, first in zip(messages, firsts, strict=True):
        message.header.vector = vector + first * IOVEC_BYTES
        message.header.count = min(IOV_MAX, len(runs) - first)
    begun = call(messages, len(messages))
    return [message.moved for message in messages[:begun]]


def _one_message(runs: Runs) -> object:
    return ctypes.byref(_MsgHdr(None, 0, _address(runs), len(runs)))


def _first_gap(runs: Runs, moved: list[int]) -> int | None:
    """The first message that was cut short although a later one moved bytes, if there is one."""
    for number, nbytes in enumerate(moved[:-1]):
        if nbytes != total_bytes(runs[number * IOV_MAX :][:IOV_MAX]):
            return number if any(moved[number + 1 :]) else None
    return None


def _leading(runs: Runs, nbytes: int) -> Iterator[tuple[int, int]]:
    """The address and length of each piece of the first `nbytes` of `runs`."""
    for address, length in runs.tolist():
        if nbytes <= 0:
            return
        yield address, min(length, nbytes)
        nbytes -= length


def _close_gaps(runs: Runs, received: list[int]) -> None:
    """Move the bytes that these messages received to the front of `runs`, which is where they belong."""
    stream = b"".join(
        ctypes.string_at(*piece)
        for number, nbytes in enumerate(received)
        for piece in _leading(runs[number * IOV_MAX :][:IOV_MAX], nbytes)
    )
    at = 0
    for address, length in _leading(runs, len(stream)):
        _memmove_with_gil(address, stream[at : at + length], length)
        at += length


def patiently(call: Callable[[], T]) -> T:
    """Make a receiving `call`, and raise BlockingIOError only once it has timed out PATIENCE times in a row.

    A socket's timeout runs from the start of a call, not from its last byte. So it is set to a fraction of
    the silence that is allowed, or a stream that stalls in the middle of a call would be given two.
    """
    for _ in range(PATIENCE - 1):
        with contextlib.suppress(BlockingIOError):
            return call()
    return call()


def receive(sock: socket.socket, runs: Runs) -> None:
    """Fill `runs` from a blocking socket, `patiently`."""
    fd = sock.fileno()

    def move(runs: Runs) -> int:
        if len(runs) <= IOV_MAX:
            return _recvmsg(fd, _one_message(runs), socket.MSG_WAITALL)
        received = _in_messages(runs, lambda *messages: _recvmmsg(fd, *messages, socket.MSG_WAITALL, None))
        # When a signal or the timeout cuts a message short, the kernel goes on with the next.
        if (gap := _first_gap(runs, received)) is not None:
            _close_gaps(runs[gap * IOV_MAX :], received[gap:])
        return sum(received)

    _transfer_all(runs, lambda rest: patiently(lambda: move(rest)))


def send_brief(sock: socket.socket, message: bytes, flags: int = 0) -> None:
    """`sock.sendall` for a few bytes. It keeps the GIL, unless the socket is full."""
    try:
        sent = _send_with_gil(sock.fileno(), message, len(message), flags | socket.MSG_DONTWAIT)
    except BlockingIOError:
        sent = 0
    if sent < len(message):
        sock.sendall(message[sent:], flags)


def read_process(pid: int, theirs: Runs, ours: Runs) -> None:
    """Copy paired runs out of another process. No call takes more than IOV_MAX of them."""
    for first in range(0, len(ours), IOV_MAX):
        remote, local = theirs[first : first + IOV_MAX], ours[first : first + IOV_MAX]
        copied = _process_vm_readv(pid, _address(local), len(local), _address(remote), len(remote), 0)
        if copied != total_bytes(local):
            raise OSError(errno.EFAULT, "part of the peer's memory is gone")


def read_bytes(pid: int, address: int, nbytes: int) -> bytes:
    """A few bytes of another process."""
    found = ctypes.create_string_buffer(nbytes)
    local, remote = _IOVEC.pack(ctypes.addressof(found), nbytes), _IOVEC.pack(address, nbytes)
    if _process_vm_readv(pid, local, 1, remote, 1, 0) != nbytes:
        raise OSError(errno.EFAULT, "part of the peer's memory is gone")
    return found.raw


def _address(runs: Runs) -> int:
    """`runs.ctypes.data`, at a tenth of the cost."""
    return ctypes.addressof(ctypes.c_char.from_buffer(runs.data))


def run_of(buffer: np.ndarray) -> Runs:
    """A whole buffer as one run."""
    return np.array([[buffer.ctypes.data, buffer.nbytes]], dtype=np.int64)


class Sender:
    """The sending end of a blocking socket. It sends by reference while that is fast, and otherwise by copy.

    Splicing returns to Python twice for each MiB, and a copy once for a whole read. So a sender that falls
    behind MIN_SPLICE_RATE copies for a while, whether it waits for the GIL, the network or the reader.

    The socket refers to spliced pages until the receiver has read them, which may be long after `send`
    returns. Only the reader's own release says that they are free.
    """

    def __init__(
        self, sock: socket.socket, pipes: PipePool | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._sock = sock
        self._fd = sock.fileno()
        self._pipes = pipes
        self._clock = clock
        self._lag = 0.0  # seconds
        self._copy_until = 0.0
        self._copying: bool | None = None  # what the socket's options are set for

    def send(self, runs: Runs) -> None:
        _transfer_all(runs, self._move)

    def _move(self, runs: Runs) -> int:
        began, pipes = self._clock(), self._pipes
        if pipes and began >= self._copy_until and (pipe := pipes.take()):
            moved = self._splice(runs, pipe, pipes)
            now = self._clock()
            self._lag = min(max(0.0, self._lag + now - began - moved / MIN_SPLICE_RATE), MAX_SPLICE_LAG)
            if self._lag == MAX_SPLICE_LAG:
                self._copy_until = now + COPY_SECONDS
            if moved:
                return moved
        return self._copy(runs)

    def _splice(self, runs: Runs, pipe: Pipe, pipes: PipePool) -> int:
        """Send through `pipe` until the reader stalls, and return it to `pipes`. Returns the bytes sent."""
        try:
            left = taken = _vmsplice(pipe.into, _address(runs), min(IOV_MAX, len(runs)), 0)
        except OSError:  # memory that cannot be pinned, such as a driver's mapping
            pipes.give_back(pipe)
            self._pipes = None
            return 0
        try:
            self._set_options(copying=False)
            while left:
                left -= os.splice(pipe.out, self._fd, left)
        except BlockingIOError:
            pass  # the reader has stalled
        finally:
            if left:  # they are only references, and the next call takes those pages again
                pipes.discard(pipe)
            else:
                pipes.give_back(pipe)
        return taken - left

    def _copy(self, runs: Runs) -> int:
        """With no pipe in hand, this blocks for as long as the reader stalls."""
        self._set_options(copying=True)
        if len(runs) <= IOV_MAX:
            return _sendmsg(self._fd, _one_message(runs), 0)
        sent = _in_messages(runs, lambda *messages: _sendmmsg(self._fd, *messages, 0))
        # Linux stops at a short message. Where a system does not, the reader's count can never come out.
        if _first_gap(runs, sent) is not None:
            raise OSError(errno.EIO, "the system left a gap in what was sent")
        return sum(sent)

    def _set_options(self, *, copying: bool) -> None:
        """A splice has a timeout, and a copy a limit on what waits to be sent. Zero sets neither."""
        if copying != self._copying:
            timeout, unsent = (0, MAX_UNSENT_BYTES) if copying else (STALL_MICROSECONDS, 0)
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, timeout))
            with contextlib.suppress(OSError):  # some sandboxes lack it
                self._sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, unsent)
            self._copying = copying


def can_splice() -> bool:
    """Whether vmsplice and splice both work here. Some sandboxes refuse them, and only Linux has them."""
    byte = np.zeros(1, dtype=np.uint8)
    run = run_of(byte)
    out, into = os.pipe()
    left, right = socket.socketpair()
    try:
        return _vmsplice(into, run.ctypes.data, 1, 0) == os.splice(out, left.fileno(), 1)
    except (AttributeError, OSError):
        return False
    finally:
        for fd in (out, into, left.detach(), right.detach()):
            os.close(fd)
