"""Importing a model's code takes the guest minutes, so a second process does it beside the other tests."""

import contextlib
import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

PROMPTS = [list(range(first, first + length)) for first, length in [(2, 15), (50, 16), (100, 49)]]


@contextlib.contextmanager
def answering(folder):
    """The future of transformers' own answers, and a function that gets a mesh's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _stand_back) as process:
        yield (
            process.submit(_call, "unsplit", folder),
            lambda: process.submit(_call, "split", folder).result(),
        )


def _stand_back():
    os.nice(19)
    gc.disable()


def _call(name, folder):
    from tests.rdma import model

    return getattr(model, name)(folder, PROMPTS, tokens=6)
