"""Real daemons and connectors on links that the kernel cuts and slows."""

import subprocess
import sys

import pytest


@pytest.mark.system
@pytest.mark.timeout(300)
@pytest.mark.parametrize("scene", ["detours", "cancellations"])
def test_a_bad_link_hurts_only_the_requests_that_are_on_it(scene, tmp_path):
    subprocess.run([sys.executable, "-m", "tests.chaos.bad_links", scene, tmp_path], check=True)
