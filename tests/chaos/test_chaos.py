"""The short form of `make chaos`."""

import json
import subprocess
import sys

import pytest

from tests.chaos.faults import KINDS


@pytest.mark.system
@pytest.mark.timeout(600)
def test_a_mesh_under_faults_answers_rightly_and_ends_idle(tmp_path):
    command = [sys.executable, "-m", "tests.chaos", "--requests=1000", "--faults=16", f"--logs={tmp_path}"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    assert result["problems"] == []
    assert result["faults"].keys() == set(KINDS)
    assert result["requests"]["aborted"] > 0
    assert result["handoffs"]["split"] > 0
