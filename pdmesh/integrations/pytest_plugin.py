"""The pytest plugin: fixtures for other projects' tests.

pytest loads it in every run, so each fixture imports what it needs only when a test asks for it.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pdmesh.connector.arguments import Pools
    from pdmesh.integrations.pytest_mesh import Mesh
    from pdmesh.integrations.pytest_pair import Pair

LEAK_SECONDS = "pdmesh_leak_seconds"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(LEAK_SECONDS, "how long pdmesh's fixtures wait for blocks to be let go", default="10")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "pdmesh_mesh(**options): pdmesh.loopback's options for that fixture")
    _leak_seconds(config)  # a mistake shows before the first test


@pytest.fixture
def pdmesh_mesh(request: pytest.FixtureRequest) -> Iterator["Mesh"]:
    """A running mesh of sim nodes on loopback: url, address, generate() and status(). A leak is an error."""
    from pdmesh.integrations.pytest_mesh import running

    options: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("pdmesh_mesh"))):  # the nearest one last
        if marker.args:
            pytest.fail("the pdmesh_mesh marker takes only keywords, such as prefill=2", pytrace=False)
        settings = {**options.get("settings", {}), **marker.kwargs.get("settings", {})}
        options |= {**marker.kwargs, "settings": settings}
    with running(options, _leak_seconds(request.config)) as mesh:
        yield mesh


@pytest.fixture
def pdmesh_pair(request: pytest.FixtureRequest) -> Callable[..., "Pair"]:
    """`with` or `async with pdmesh_pair(prefill_pool, decode_pool)`: two connectors, and faults to inject."""
    from pdmesh.integrations.pytest_pair import Pair

    def make(prefill: "Pools", decode: "Pools", **options: Any) -> Pair:
        return Pair(prefill, decode, options, _leak_seconds(request.config))

    return make


def _leak_seconds(config: pytest.Config) -> float:
    try:
        if (seconds := float(config.getini(LEAK_SECONDS))) >= 0:
            return seconds
    except ValueError:
        pass
    raise pytest.UsageError(f"{LEAK_SECONDS} is a number of seconds, not {config.getini(LEAK_SECONDS)!r}")
