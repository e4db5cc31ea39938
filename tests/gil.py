"""Seeing whether code gives up the GIL, which costs 5 ms each time beside a busy thread."""

import gc
import sys
import threading
from collections.abc import Callable


def handovers(work: Callable[[], object]) -> int:
    """How often a waiting thread got the GIL during `work`. It may miss a release, but never makes one up."""
    turns = 0
    stop = threading.Event()

    def rival() -> None:
        nonlocal turns
        while not stop.wait(1e-4):
            turns += 1

    interval = sys.getswitchinterval()
    sys.setswitchinterval(600)  # so that the rival never takes it by force
    gc.disable()  # a finalizer of another test's could release it
    thread = threading.Thread(target=rival)
    thread.start()
    try:
        before = turns
        work()
        return turns - before
    finally:
        stop.set()
        gc.enable()
        sys.setswitchinterval(interval)
        thread.join()
