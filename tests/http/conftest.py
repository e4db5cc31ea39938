import pytest

from tests.mesh.meshes import pair


@pytest.fixture
async def mesh():
    async with pair() as mesh:
        yield mesh


@pytest.fixture
def streamed(monkeypatch):
    """Given a daemon, a list that gets each request that reaches its service."""

    def watch(daemon):
        stream, requests = daemon._service.stream, []
        monkeypatch.setattr(daemon._service, "stream", lambda each: requests.append(each) or stream(each))
        return requests

    return watch
