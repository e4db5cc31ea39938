"""A node's process under `pdmesh up`.

The first line of its standard input is a NodeSpec, so no secret is on its command line. It stops when that
input closes, so it never outlives its parent. It writes ChildReports to its standard output.
"""

import contextlib
import os
import signal
import sys
import threading
from functools import partial

import msgspec

from pdmesh.config import Config
from pdmesh.errors import Error
from pdmesh.launch.embed import Daemon, Node
from pdmesh.launch.process import serve, start_logging
from pdmesh.launch.resources import take_cores, take_memory
from pdmesh.launch.servers.commands import ServerSpec
from pdmesh.launch.servers.running import node_with_server
from pdmesh.launch.supervisor import ChildReport


class NodeSpec(msgspec.Struct):
    """A child's settings, and its place among the nodes on its machine."""

    config: Config
    index: int  # of `count` nodes that share the machine
    count: int
    server: ServerSpec | None = None  # for a node beside an engine
    python_path: str = ""  # the user's PYTHONPATH, since the server may have another Python


def main() -> int:
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        return 1
    spec = msgspec.json.decode(line, type=NodeSpec)
    config = spec.config
    if spec.server:
        os.environ["PYTHONPATH"] = spec.python_path
    else:
        config = take_cores(config, spec.index, spec.count)
        os.environ["OMP_NUM_THREADS"] = str(config.model.threads)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_follow_parent, daemon=True).start()
    start_logging(str(config.node.id), config.log.level, config.log.format)
    pipe = os.dup(1)
    os.dup2(2, 1)  # what libraries print is no report

    served = False

    def report(what: str | Error | Daemon) -> None:
        nonlocal served
        served = served or isinstance(what, Daemon)
        with contextlib.suppress(BrokenPipeError):
            os.write(pipe, msgspec.json.encode(ChildReport.of(what, served=served)) + b"\n")

    try:
        if spec.server:
            node = node_with_server(config, spec.server, report, partial(Node, progress=report))
            serve(node, on_ready=report, role=config.node.role)
            return 0
        report("Importing torch")
        config = take_memory(config, spec.index, spec.count)
        if config.model.engine == "torch":
            _keep_only_download_bars()
        serve(Node(config, progress=report), on_ready=report)
    except Error as error:
        report(error)
        return 1
    return 0


def _follow_parent() -> None:
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGINT)  # not SIGTERM: with the router gone, nothing is left to drain for


def _keep_only_download_bars() -> None:
    """Turn off loading bars, which every node would draw on one terminal. Only one node downloads."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    if not are_progress_bars_disabled():
        disable_progress_bar()  # type: ignore[no-untyped-call]
        enable_progress_bars()


if __name__ == "__main__":
    sys.exit(main())
