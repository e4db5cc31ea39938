"""Another project, with pdmesh installed from its wheel, whose tests are examples in docs/api/python.md."""

import re
import sys

import pytest

from tests.interop.programs import ROOT, run

pytestmark = pytest.mark.interop

OWN = """
from pathlib import Path

import openai
import pytest

import pdmesh

LAYOUT = pdmesh.KVLayout(layers=1, kv_heads=1, head_dim=8, block_size=4, dtype="float32")
OPEN = []


def test_the_package_is_the_installed_one_and_is_typed():
    assert Path(pdmesh.__file__).with_name("py.typed").samefile("../site/pdmesh/py.typed")


def test_leaks_a_lease(pdmesh_pair):
    with pdmesh_pair(pdmesh.KVPool(LAYOUT, 2), pdmesh.KVPool(LAYOUT, 2)) as pair:
        pair.prefill.offer([0])


@pytest.mark.pdmesh_mesh(settings={"sim.inter_token_latency": 3_600_000})
def test_leaks_a_stream(pdmesh_mesh):
    client = openai.OpenAI(base_url=f"{pdmesh_mesh.url}/v1", api_key="none")
    OPEN.append(client.completions.create(model="any", prompt="Hello", stream=True))
"""


def test_a_separate_project_uses_the_fixtures_and_is_told_of_its_leaks(tmp_path):
    site, project = tmp_path / "site", tmp_path / "project"
    status, said = run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "-t", site, ROOT)
    assert status == 0, said
    project.mkdir()
    (project / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\npdmesh_leak_seconds = 3\n")
    (project / "test_own.py").write_text(OWN)
    section = (ROOT / "docs/api/python.md").read_text().partition("\n## The pytest fixtures\n")[2]
    examples = re.findall(r"^```python\n(.*?)^```", section, re.M | re.S)
    for number, example in enumerate(examples):
        (project / f"test_example_{number}.py").write_text(example)

    _, said = run(sys.executable, "-m", "pytest", "-q", cwd=project, PYTHONPATH=str(site))
    assert re.findall(r"^(FAILED|ERROR) \S+::(\w+)", said, re.M) == [
        ("FAILED", "test_leaks_a_lease"),
        ("ERROR", "test_leaks_a_stream"),
    ], said
    assert "1 failed, 7 passed" in said
    assert "pdmesh_pair leaked: prefill has 1 lease(s) open" in said
    assert "pdmesh_mesh leaked: decode-0 has 1 blocks held" in said
