"""A node's process under `pdmesh up`.

Its order is the first line of its standard input, whose end is its signal to stop: so it never outlives its
parent, however that dies. It reports on its standard output.
"""

import contextlib
import os
import signal
import sys
import threading

import msgspec

from pdmesh.config import Config
from pdmesh.errors import Error
from pdmesh.launch.embed import Node
from pdmesh.launch.process import serve, start_logging
from pdmesh.launch.share import take_cores, take_memory


class Order(msgspec.Struct):
    config: Config
    index: int  # of `count` nodes that share the machine
    count: int
    log_level: str


class Report(msgspec.Struct):
    text: str
    code: str | None = None  # the class of the error that ends the process; else `text` is progress


def main() -> int:
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        return 1
    order = msgspec.json.decode(line, type=Order)
    config = take_cores(order.config, order.index, order.count)
    os.environ["OMP_NUM_THREADS"] = str(config.model.threads)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_follow_parent, daemon=True).start()
    start_logging(str(config.node.id), order.log_level)
    pipe = os.dup(1)
    os.dup2(2, 1)  # what libraries print is no report

    def report(text: str, code: str | None = None) -> None:
        printable = text[:4096].encode(errors="replace").decode()
        with contextlib.suppress(BrokenPipeError):
            os.write(pipe, msgspec.json.encode(Report(printable, code)) + b"\n")

    try:
        report("Importing torch")
        config = take_memory(config, order.index, order.count)
        if config.model.engine == "torch":
            _keep_only_download_bars()
        serve(Node(config, progress=report), lambda: None)
    except Error as error:
        report(str(error), type(error).__name__)
        return 1
    return 0


def _follow_parent() -> None:
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _keep_only_download_bars() -> None:
    """The nodes share a terminal. One downloads while the others wait, but all would draw loading bars."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    if not are_progress_bars_disabled():
        disable_progress_bar()  # type: ignore[no-untyped-call]
        enable_progress_bars()


if __name__ == "__main__":
    sys.exit(main())
