"""The commands of docs/embed/sglang.md, with a tiny model. Their fixed ports need a network namespace."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sglang.servers import ENVIRONMENT, assert_same, environment, prompt

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

PAGE = (Path(__file__).parents[2] / "docs/embed/sglang.md").read_text()


def block(words):
    (found,) = [code for code in re.findall(r"^```sh\n(.*?)^```", PAGE, re.M | re.S) if words in code]
    return found


@pytest.fixture(autouse=True)
def _isolated():
    assert not subprocess.check_output(["ip", "route"]), "run it under benchmarks/isolated"


def test_the_commands_for_one_host_without_a_gpu(model, tmp_path):
    """The only servers here that start as a user's do, with no fork."""
    setup, settings = block("tests/sglang/setup").split("\n", 1)
    assert setup.startswith("tests/sglang/setup .venv-sglang")  # as the Makefile has run it
    serve = block("sglang serve").replace("HuggingFaceTB/SmolLM2-135M-Instruct", model)
    variables = {name: value for name, value in environment().items() if name not in ENVIRONMENT}
    variables |= {"HF_HUB_OFFLINE": "1", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    log, replies = tmp_path / "log", tmp_path / "replies"
    # It ends with the first of its jobs: the requests, or a server that has failed.
    script = f"{settings}{serve}(\n{block('curl')}) > {replies} &\nwait -n"
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-c", script], env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        assert shell.wait(800) == 0, log.read_text()[-8000:]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert '"object":"chat.completion"' in replies.read_text()
    assert float(re.search(r"pdmesh_loaded_bytes_total{.*} (\S+)", replies.read_text())[1]) > 0


def test_the_variables_for_several_hosts(fleet, model, unsplit, tmp_path):
    (tmp_path / "secret").write_text("a secret for the tests")
    exports = block("PDMESH_SECRET_FILE").replace("/etc/pdmesh/secret", str(tmp_path / "secret"))
    printed = subprocess.check_output(["bash", "-c", f"{exports}env"], env={}, text=True)
    variables = dict(re.findall(r"^((?:PDMESH|SGLANG)_\w+)=(.*)", printed, re.M))
    host = variables["SGLANG_HOST_IP"]
    subprocess.run(["ip", "address", "add", f"{host}/32", "dev", "lo"], check=True)
    fleet.callback(subprocess.run, ["ip", "address", "del", f"{host}/32", "dev", "lo"], check=True)
    prefill = fleet.server(model, "prefill", "--host", "0.0.0.0", variables=variables)
    # Both are on one host here, so decode leaves the fixed ports to prefill.
    unfixed = {"PDMESH_SGLANG_LISTEN": "", "PDMESH_SGLANG_DATA_PORT": ""}
    decode = fleet.server(model, "decode", "--host", "0.0.0.0", variables=variables | unfixed)
    prefill.url = f"http://{host}:{prefill.port}"  # the router names this host in each request
    assert_same(fleet.router(prefill, decode).answer(prompt(17, seed=2)), unsplit(prompt(17, seed=2)))
    assert f"offers KV at {host}:7000" in prefill.log.read_text()
