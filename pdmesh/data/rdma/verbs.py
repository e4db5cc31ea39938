"""pyverbs, imported on demand."""

import contextlib
import importlib
import logging
from collections.abc import Iterator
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
SEND_SIGNALED = 2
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


def _module(name: str) -> Any:
    return importlib.import_module(f"pyverbs.{name}")
