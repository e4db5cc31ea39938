"""The adapter beside a released one, and inside a newer vLLM."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pdmesh
import pdmesh.integrations.vllm
from tests.releases import RELEASES, ROOT
from tests.releases.checkout import extract
from tests.releases.conftest import Remote

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

PROMPT = list(range(1, 101))
ONE_TABLE = {"flags": {"disable_hybrid_kv_cache_manager": True}}


@pytest.fixture(scope="module", params=RELEASES)
def puppet(request, rig, tmp_path_factory):
    """The rig in another process, around a release's pdmesh."""
    tree = extract(request.param, tmp_path_factory.mktemp(request.param))
    shutil.rmtree(tree / "tests")
    path = os.pathsep.join([str(tree), str(ROOT), os.environ.get("PYTHONPATH", "")])
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-P", "-m", "tests.vllm.puppet", str(theirs.fileno())]
    environment = os.environ | {"PYTHONPATH": path}
    with ours, subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        try:
            remote = Remote(ours)
            yield remote
            assert {Path(file).is_relative_to(tree) for file in remote.sources()} == {True}
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {}),
        ({"ranks": 2, "order": "BLNHC"}, {"ranks": 4}),
        ({"block_size": 64, "kernel_block_size": 32}, {}),
        ({"layers": ("mla", "mla"), "ranks": 2}, {"layers": ("mla", "mla")}),
        ({"drafts": 3}, {"drafts": 3}),
        ({"layers": ("window", "full")}, {"layers": ("window", "full"), **ONE_TABLE}),
    ],
)
def test_a_release_and_today_exchange_kv_in_both_directions(puppet, engine, rig, model, old, new):
    puppet.start(model, lease_seconds=600, **old)
    today, last = engine(lease_seconds=600, **new), new.get("drafts", 1)
    today.decode(PROMPT[:40], None)
    assert today.decode(PROMPT, puppet.prefill(PROMPT)) == last
    assert puppet.decode(PROMPT[::-1], today.prefill(PROMPT[::-1])) == last
    rig.settle(today)
    assert set(puppet.stop()["ended"]) == set(today.seen["ended"]) == {"released"}


@pytest.mark.parametrize("new", [{"layers": ("window", "full")}, {"stages": (1, 1)}])
def test_a_release_refuses_groups_and_stages(puppet, engine, model, caplog, new):
    puppet.start(model, layers=new.get("layers", ("full", "full")), lease_seconds=1)
    today = engine(lease_seconds=1, **new)
    assert today.decode(PROMPT, puppet.prefill(PROMPT)) == len(PROMPT)
    assert puppet.decode(PROMPT[::-1], today.prefill(PROMPT[::-1])) == len(PROMPT)
    assert "protocol differs" in caplog.text
    assert "loaded" not in puppet.stop() | today.seen


def test_a_newer_vllm_is_admitted_with_a_warning_and_has_its_own_page_format(engine, monkeypatch, caplog):
    tested = engine(lease_seconds=600)
    assert "was tested with" not in caplog.text
    monkeypatch.setattr("vllm.__version__", "0.36.1")
    prefill, decode = engine(), engine()
    assert "was tested with vLLM 0.35, and this is vLLM 0.36.1" in caplog.text
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)) == 1
    assert decode.decode(PROMPT[::-1], tested.prefill(PROMPT[::-1])) == len(PROMPT)
    assert "page_format differs: 'vllm-0.36 " in caplog.text


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("vllm.v1.request.Request.truncate_block_hashes", None, "Request has no truncate_block_hashes"),
        ("vllm.v1.kv_cache_interface.AttentionSpec.unpadded_page_size_bytes", None, "has no unpadded_page"),
        ("KVConnectorBase_V1.bind_kv_cache_manager", None, "has no bind_kv_cache_manager"),
        ("KVConnectorBase_V1.on_new_request", None, "on_new_request is no longer called"),
        ("KVConnectorBase_V1.may_load_async", lambda self, request, more: 0, "may_load_async has other"),
    ],
)
def test_a_newer_vllm_that_has_changed_is_refused(rig, monkeypatch, attribute, value, reason):
    if not attribute.startswith("vllm."):
        attribute = f"vllm.distributed.kv_transfer.kv_connector.v1.base.{attribute}"
    monkeypatch.setattr("vllm.__version__", "0.36.1")
    monkeypatch.setattr(attribute, value) if value else monkeypatch.delattr(attribute)
    with pytest.raises(pdmesh.ConfigError, match=f"cannot run in vLLM 0.36.1: .*{reason}"):
        _ = pdmesh.integrations.vllm.PdmeshConnector
