"""Each release's connector and today's over RDMA, each as the owner and as the reader."""

import asyncio
import contextlib
import importlib
import multiprocessing
import sys
from pathlib import Path

import pytest

from tests.rdma.fabric import OWNER, READER, second_rail
from tests.releases import RELEASES
from tests.releases.checkout import extract
from tests.releases.conftest import Remote
from tests.releases.test_mixed_connectors import EMPTY, INTO, KV, LAYOUT, OFFERED, STAGED, check_load

pytestmark = pytest.mark.rdma

TWO_NICS = {"owner": {"rdma_device": ["rxe1", "rxe3"]}, "reader": {"rdma_device": ["rxe0", "rxe2"]}}


def serve(tree, connection):
    if tree:
        for name in [name for name in sys.modules if name.split(".")[0] == "pdmesh"]:
            del sys.modules[name]
        sys.path.insert(0, str(tree))
    sys.modules.pop("tests.releases.puppet", None)
    asyncio.run(importlib.import_module("tests.releases.puppet").serve(connection))


@contextlib.contextmanager
def forked(tree=None):
    """A puppet that runs this tree, or today's. It is forked, as importing torch takes the guest a minute."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(tree, theirs))
    process.start()
    theirs.close()
    try:
        yield Remote(ours)
    finally:
        process.kill()
        process.join()
        ours.close()


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.timeout(600)
def test_blocks_arrive_in_both_directions_however_many_nics_todays_end_has(release, tmp_path):
    with second_rail(), forked(extract(release, tmp_path)) as old, forked() as new:
        for owner, theirs, reader, ours in [
            (old, OWNER, new, READER),
            (old, OWNER | STAGED, new, TWO_NICS["reader"]),
            (new, OWNER | STAGED, old, READER),
            (new, TWO_NICS["owner"], old, {"rdma_device": "rxe2"}),
        ]:
            options = {"transport": "rdma", "silence_seconds": 60}
            source = owner.connector(LAYOUT, KV, **options, **theirs)
            target = reader.connector(LAYOUT, EMPTY, **options, **ours)
            reader.start_load(target, [owner.offer(source, OFFERED)], INTO, skip=1)
            check_load(reader, target, "rdma")
            assert owner.lease(source, "wait_sync") == "released"
            reader.reset()
            owner.reset()
        assert all(Path(file).is_relative_to(tmp_path) for file in old.sources())
