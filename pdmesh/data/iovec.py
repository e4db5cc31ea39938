"""Vectored system calls on raw addresses. ctypes releases the GIL, and no payload passes through Python."""

import contextlib
import ctypes
import errno
import os
import select
import socket
import struct
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_ssize_t, c_uint, c_ulong, c_void_p
from typing import TypeVar

import numpy as np

from pdmesh.data.pipes import Pipe, PipePool
from pdmesh.data.plan import Runs

T = TypeVar("T")
PATIENCE = 10  # receive timeouts in one silence
IOV_MAX = 1024
IOVEC_BYTES = 16
STALL_MICROSECONDS = 20_000  # a sender whose socket stays full this long gives up its pipe

_libc = ctypes.CDLL(None, use_errno=True)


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


def _bind(name: str, *argtypes: type) -> Callable[..., int]:
    """The libc function, raising OSError. Where the system has none, that is ENOSYS."""
    function = getattr(_libc, name, None)
    if function:
        function.argtypes = argtypes
        function.restype = c_ssize_t

    def call(*arguments: object) -> int:
        if not function:
            raise OSError(errno.ENOSYS, f"this system has no {name}")
        while True:
            result: int = function(*arguments)
            if result >= 0:
                return result
            code = ctypes.get_errno()
            if code != errno.EINTR:
                raise OSError(code, os.strerror(code))

    return call


_recvmsg = _bind("recvmsg", c_int, c_void_p, c_int)
_sendmsg = _bind("sendmsg", c_int, c_void_p, c_int)
_vmsplice = _bind("vmsplice", c_int, c_void_p, c_size_t, c_uint)
_process_vm_readv = _bind("process_vm_readv", c_int, c_void_p, c_ulong, c_void_p, c_ulong, c_ulong)


def _transfer_all(runs: Runs, move: Callable[[int, int], int]) -> None:
    """Call `move(iovec address, count)` until it has moved every byte. `runs` is used up."""
    vector = runs.ctypes.data
    ends = runs[:, 1].cumsum()
    total = int(ends[-1])
    done = 0  # bytes
    first = 0  # the first run that is not finished
    while True:
        moved = move(vector + first * IOVEC_BYTES, min(IOV_MAX, len(runs) - first))
        if not moved:
            raise ConnectionError("the peer closed the connection")
        done += moved
        if done == total:
            return
        first = int(ends.searchsorted(done, "right"))
        # Trim that run to its remainder.
        left = ends[first] - done
        runs[first, 0] += runs[first, 1] - left
        runs[first, 1] = left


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

    def move(at: int, count: int) -> int:
        return patiently(lambda: _recvmsg(fd, ctypes.byref(_MsgHdr(None, 0, at, count)), socket.MSG_WAITALL))

    _transfer_all(runs, move)


def read_process(pid: int, theirs: Runs, ours: Runs) -> None:
    """Copy paired runs out of another process."""
    for first in range(0, len(ours), IOV_MAX):
        remote, local = theirs[first : first + IOV_MAX], ours[first : first + IOV_MAX]
        copied = _process_vm_readv(pid, local.ctypes.data, len(local), remote.ctypes.data, len(remote), 0)
        if copied != local[:, 1].sum():
            raise OSError(errno.EFAULT, "part of the peer's memory is gone")


def run_of(buffer: np.ndarray) -> Runs:
    """A whole buffer as one run."""
    return np.array([[buffer.ctypes.data, buffer.nbytes]], dtype=np.int64)


class Sender:
    """The sending end of a blocking socket. It sends by reference if a pipe is free, and otherwise by copy.

    The socket refers to the pages until the receiver has read them, which may be long after `send` returns.
    Only the reader's own release says that they are free.
    """

    def __init__(self, sock: socket.socket, pipes: PipePool | None) -> None:
        self._fd = sock.fileno()
        self._pipes = pipes
        self._writable = select.poll()
        self._writable.register(self._fd, select.POLLOUT)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, STALL_MICROSECONDS))

    def send(self, runs: Runs) -> None:
        _transfer_all(runs, self._move)

    def _move(self, vector: int, count: int) -> int:
        while True:
            pipes = self._pipes
            if pipes and (pipe := pipes.take()):
                moved = self._splice(vector, count, pipe, pipes)
            else:
                moved = self._copy(vector, count)
            if moved:
                return moved
            self._writable.poll()  # with no pipe in hand, for as long as the reader stalls

    def _splice(self, vector: int, count: int, pipe: Pipe, pipes: PipePool) -> int:
        """Send through `pipe` until the reader stalls, and return it to `pipes`. Returns the bytes sent."""
        try:
            left = taken = _vmsplice(pipe.into, vector, count, 0)
        except OSError:  # memory that cannot be pinned, such as a driver's mapping
            pipes.give_back(pipe)
            self._pipes = None
            return 0
        try:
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

    def _copy(self, vector: int, count: int) -> int:
        try:
            return _sendmsg(self._fd, ctypes.byref(_MsgHdr(None, 0, vector, count)), 0)
        except BlockingIOError:
            return 0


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
