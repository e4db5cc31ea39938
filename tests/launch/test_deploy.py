"""docs/operate/deploy.md, word for word."""

import subprocess
import sys

import pytest


@pytest.mark.system
def test_the_pages_commands_make_a_mesh_that_needs_the_key_and_tells_its_faults(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.launch.deploy_page", tmp_path], check=True)
