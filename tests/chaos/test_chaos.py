"""The short form of `make chaos`."""

import json
import subprocess
import sys

import pytest

from tests.chaos.effects import EFFECTS
from tests.chaos.faults import BURSTS, KINDS
from tests.heavy_requests import KINDS as HOSTILE_KINDS


@pytest.mark.system
@pytest.mark.timeout(600)
def test_a_mesh_under_faults_answers_rightly_and_ends_idle(tmp_path):
    command = [sys.executable, "-m", "tests.chaos", "--requests=1000", "--faults=16", f"--logs={tmp_path}"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    assert result["problems"] == []
    assert result["faults"].keys() == set(KINDS)
    assert {effect for effect, count in result["effects"].items() if count} == set(EFFECTS)
    assert result["hostile kinds answered"] == len(HOSTILE_KINDS)
    assert result["requests outside overload"] > 0
    requests = result["requests"]
    assert requests["steady"]["aborted"] > 0
    assert requests["hostile"].keys() >= {"right", "right 4xx"}
    for burst in BURSTS:
        assert requests[burst].keys() >= {"right", "refused"}
    assert result["handoffs"]["split"] > 0
