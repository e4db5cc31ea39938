import contextlib
import threading

import pytest

from tests.cache.tiers.rig import Rig


@pytest.fixture
def rigs():
    """Makes rigs. At the end each must hold no slot, and leave no thread."""
    threads = set(threading.enumerate())
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(contextlib.closing(Rig(**settings)))
    assert set(threading.enumerate()) <= threads


@pytest.fixture
def server(tmp_path):
    from tests.cache.tiers.server import Server  # `make test-gpu` does without redis

    server = Server(tmp_path)
    yield server
    server.kill()
