"""pyverbs, imported on demand."""

import contextlib
import importlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from pdmesh.errors import Error, Unavailable

# These numbers are the ABI of libibverbs. The module in which pyverbs keeps them varies with its release.
NODE_CA = 1
PORT_ACTIVE = 4
LINK_LAYER_ETHERNET = 2
ACCESS_LOCAL_WRITE = 1
ACCESS_REMOTE_READ = 1 << 2
ACCESS_RELAXED_ORDERING = 1 << 20
QPT_RC = 2
QP_STATE = 1
QPS_ERR = 6
QP_INIT_ATTR_PD = 1
QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6
QP_EX_WITH_RDMA_READ = 1 << 4
WR_RDMA_READ = 4
SEND_FENCE = 1
SEND_SIGNALED = 2
EVENT_DEVICE_FATAL = 8
EVENT_GID_CHANGE = 18
PORT_EVENTS = frozenset(range(8, 13))  # that, and a port's being up or down, a new LID, a new P_Key table
MTUS = (256, 512, 1024, 2048, 4096)  # enum ibv_mtu counts these from 1

HOW_TO_INSTALL = (
    "install the system's package (python3-pyverbs), which matches its libibverbs, and make it "
    "importable here as docs/operate/rdma.md shows"
)


class Verbs:
    """The modules of pyverbs. No call of theirs releases the GIL, and a closed object must never be used."""

    def __init__(self) -> None:
        # pyverbs calls logging.basicConfig on import, which does nothing while the root logger has a handler.
        placeholder = logging.NullHandler()
        logging.root.addHandler(placeholder)
        try:
            self.device = _module("device")
            self.pd = _module("pd")
            self.mr = _module("mr")
            self.cq = _module("cq")
            self.qp = _module("qp")
            self.wr = _module("wr")
            self.addr = _module("addr")
            self.Error: type[Exception] = _module("pyverbs_error").PyverbsError
        except ImportError as error:
            problem = "is not installed" if error.name == "pyverbs" else f"does not load ({error})"
            raise Unavailable(f"RDMA needs pyverbs, which {problem}: {HOW_TO_INSTALL}") from None
        finally:
            logging.root.removeHandler(placeholder)

    @contextlib.contextmanager
    def failing_as(self, kind: type[Error], what: str) -> Iterator[None]:
        try:
            yield
        except self.Error as error:
            raise kind(f"{what}: {error}") from None

    def open_with_events(self, create: Callable[[], Any], attribute: str) -> tuple[Any, int]:
        """A new context or completion channel, and the descriptor of its events, made non-blocking.

        Some releases of pyverbs have no such `attribute`. Then it is the one that is new in /proc/self/fd,
        and if another thread has opened one meanwhile, this tries again.
        """
        for _ in range(8):
            before = _blocking_event_files()
            opened = create()
            told = getattr(opened, attribute, None)
            new = _blocking_event_files() - before if told is None else {told}
            if len(new) == 1:
                fd = new.pop()
                os.set_blocking(fd, False)
                return opened, fd
            opened.close()
        raise Unavailable("cannot find the descriptor of a NIC's events in /proc/self/fd")


def _blocking_event_files() -> set[int]:
    """The descriptors of verbs events that `open_with_events` has not claimed."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # closed meanwhile
            if os.readlink(f"/proc/self/fd/{fd}").endswith("[infinibandevent]") and os.get_blocking(fd):
                found.add(fd)
    return found


def _module(name: str) -> Any:
    return importlib.import_module(f"pyverbs.{name}")
