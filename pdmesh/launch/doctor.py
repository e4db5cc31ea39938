"""The checks behind `pdmesh doctor`: what this machine has for moving KV, and how to get the rest."""

import mmap
import os
import re
import resource
import secrets
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pdmesh.data import iovec, rdma, shm
from pdmesh.errors import Unavailable

# Reading one's parent takes the same permission as reading a sibling. Reading a child takes less.
READ_PARENT = """
import sys
import numpy as np
from pdmesh.data import iovec
found = np.zeros(int(sys.argv[3]), dtype=np.uint8)
try:
    iovec.read_process(int(sys.argv[1]), np.array([[int(sys.argv[2]), len(found)]]), iovec.run_of(found))
    print(found.tobytes().hex())
except OSError as error:
    print(error.strerror)
"""


class Finding(NamedTuple):
    """The result of one check, with advice if there is something to improve."""

    ok: bool
    detail: str
    fix: str | None = None


def examine() -> dict[str, dict[str, Finding]]:
    """The transports, best first; and what else bears on their speed."""
    return {
        "transports": {"ipc": _ipc(), "rdma": _rdma(), "shm": _shm(), "tcp": _tcp()},
        "machine": {"huge_pages": _huge_pages(), "memlock": _memlock(), "cuda": _cuda()},
    }


def gpudirect(detail: str, fault: str, *, staged: bool) -> Finding:
    """The verdict on GPUDirect, after RDMA has worked. `fault` is why this end was staged, if it was."""
    if not staged:
        return Finding(True, detail)
    fix = fault or "force_staging is set, or the other end has no GPUDirect, and its log says why"
    return Finding(False, f"staged through host memory: {detail}", fix)


def _ipc() -> Finding:
    """Trying it takes memory on a GPU, which may be full, so only --device does."""
    if torch.cuda.is_available():
        return Finding(False, "not tried", "for pools on a GPU: give --device cuda to try it, and GPUDirect")
    return Finding(False, "not available", "it is for pools on a GPU")


def _rdma() -> Finding:
    try:
        return Finding(True, "; ".join(map(str, rdma.describe())))
    except Unavailable as error:
        return Finding(False, "not available", error.message)


def _shm() -> Finding:
    try:
        shm.probe()
    except Unavailable as error:
        return Finding(False, "not available", error.message)
    nonce = np.frombuffer(secrets.token_bytes(16), dtype=np.uint8)
    command = [
        sys.executable,
        "-P",
        "-c",
        READ_PARENT,
        *map(str, (os.getpid(), nonce.ctypes.data, len(nonce))),
    ]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        output = subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=60
        ).stdout.strip()
    except subprocess.TimeoutExpired:
        output = "it did not finish"
    if output == nonce.tobytes().hex():
        return Finding(True, "another process read this one's memory")
    scope = _read("/proc/sys/kernel/yama/ptrace_scope")
    detail = f"another process cannot read this one's memory: {output or 'it failed'}"
    return Finding(False, f"{detail}; ptrace_scope is {scope}" if scope else detail, shm.HOW_TO_ALLOW)


def _tcp() -> Finding:
    if iovec.can_splice():
        return Finding(True, "zero-copy, with vmsplice and splice")
    return Finding(
        True, "with sendmsg, which copies", "zero-copy needs Linux, with vmsplice and splice allowed"
    )


def _huge_pages() -> Finding:
    path = "/sys/kernel/mm/transparent_hugepage/enabled"
    mode = re.search(r"\[(\w+)\]", _read(path))
    if not mode or not hasattr(mmap, "MADV_HUGEPAGE"):
        return Finding(False, "this kernel has no transparent huge pages, so pools use small ones")
    if mode[1] == "never":
        return Finding(False, "transparent huge pages are off", f"as root: echo madvise > {path}")
    return Finding(True, f"transparent huge pages: {mode[1]}")


def _memlock() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding(True, "unlimited")
    return Finding(
        False,
        f"{limit / 2**20:,.1f} MiB, and RDMA locks the whole pool",
        "for RDMA: `ulimit -l unlimited`, LimitMEMLOCK=infinity in systemd, or --ulimit memlock=-1 in Docker",
    )


def _cuda() -> Finding:
    if torch.cuda.is_available():
        names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
        return Finding(True, f"CUDA {torch.version.cuda}: {', '.join(names)}")
    if not torch.version.cuda:
        return Finding(
            False, f"torch {torch.__version__} has no CUDA", "for a GPU: install a CUDA build of torch"
        )
    return Finding(False, "torch finds no GPU", "for a GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES")


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
