import asyncio

import pytest

from tests.interop.programs import KEY, PDMESH, healthy, started
from tests.relay import free_port


@pytest.fixture(scope="session")
def up():
    """The URL of a `pdmesh up` that has the sim engine, a host tier and an API key."""
    port = free_port()
    settings = ("--set", "cache.blocks=512", "--set", "cache.host_blocks=64", "--set", "node.control_port=0")
    with started(*PDMESH, "up", "--engine", "sim", "--port", port, *settings, PDMESH_API_KEY=KEY) as process:
        yield asyncio.run(healthy(process, f"http://127.0.0.1:{port}"))
        process.terminate()  # so that it takes its nodes and its secret's file with it
        process.wait()
