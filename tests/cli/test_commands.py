"""The commands, as real processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp
import click
import pytest
from click.testing import CliRunner

import pdmesh
from pdmesh.cli import main
from pdmesh.cli.settings import configured
from pdmesh.launch.share import _cpu_quota
from tests.launch.processes import command, finished, living, says
from tests.mesh.meshes import SIM, ask, idle, node, nodes_of, until
from tests.models import tiny_model
from tests.relay import free_port


def listening_ports(pid):
    sockets = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for path in Path("/proc/net").glob("tcp*") for line in path.read_text().splitlines()]
    return {int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def has_torch(pid):
    return "libtorch" in Path(f"/proc/{pid}/maps").read_text()


def test_help_loads_no_torch():
    script = "import sys, pdmesh.cli as c; c.main(['--help'], standalone_mode=False); print(*sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "generate" in words
    assert not {"torch", "transformers"} & set(words)


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    @click.command()
    @configured()
    def show(config):
        click.echo(config.model.name)

    path = tmp_path / "mesh.toml"
    path.write_text('model.name = "file"')
    flags, variable = (
        ["--config", path, "--set", "model.name=set", "--model", "flag"],
        {"PDMESH_MODEL_NAME": "variable"},
    )
    runs = [(flags[:2], {}), (flags[:2], variable), (flags[:4], variable), (flags, variable)]
    outputs = [CliRunner().invoke(show, arguments, env=environment).output for arguments, environment in runs]
    assert outputs == ["file\n", "variable\n", "set\n", "flag\n"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("up --transport tpc", "--transport: transfer.transport cannot be 'tpc'"),
        ("serve --set cache.bloks=1", "--set: unknown key 'cache.bloks'; did you mean 'cache.blocks'?"),
        ("serve --set cache.blocks", "write section.key=value"),
        ("serve --router nowhere", "'nowhere' has no port"),
        ("generate Hi --top-p 2", "top_p is not valid"),
    ],
)
def test_a_bad_flag_gets_one_line(arguments, message):
    result = CliRunner().invoke(main, arguments.split())
    [line] = result.output.splitlines()
    assert (result.exit_code, line[:7], message in line) == (1, "Error: ", True)


def test_doctor():
    found = json.loads(CliRunner().invoke(main, ["doctor", "--json"]).stdout)
    assert list(found["transports"]) == ["rdma", "shm", "tcp"]
    assert found["transports"]["tcp"]["ok"]
    assert all(finding["ok"] or finding["fix"] for finding in found["transports"].values())
    shown = CliRunner().invoke(main, ["doctor"]).stdout
    for name, finding in (found["transports"] | found["machine"]).items():
        assert re.search(f"^{name.replace('_', ' ')} +{'yes' if finding['ok'] else 'no'} ", shown, re.M)


async def test_generate_starts_two_daemons_and_sums_up_the_hand_off():
    flags = ["--engine=sim", "--transport=tcp", "--max-tokens=12", "--temperature=1", "--seed=3"]
    status, out, err = await finished("generate", "-", *flags, stdin="Héllo".encode())
    async with node("both") as lone:
        messages = [{"role": "user", "content": "Héllo"}]
        expected = await ask(lone, messages=messages, max_tokens=12, temperature=1, seed=3)
    assert (status, out) == (0, f"{expected.text}\n")
    assert re.search(r"decode-0 +The KV pool holds", err)
    assert re.search(r"Hand-off: 16,384 bytes .* over tcp in [\d.]+ m?s", err)


async def test_generate_sends_a_plain_prompt_when_asked_or_without_a_template(tmp_path):
    name = tiny_model(tmp_path)
    os.remove(tmp_path / "chat_template.jinja")
    for settings, flags in (({}, ["--raw"]), ({"model.engine": "torch", "model.name": name}, [])):
        async with node("both", settings) as daemon:
            status, out, err = await finished(
                "generate", "[b]Hi", "--url", daemon.url, "--max-tokens=8", *flags
            )
            assert (status, out) == (0, f"{(await ask(daemon, '[b]Hi')).text}\n")
            assert "Hand-off: none" in err


async def test_generate_mentions_reuse():
    prompt = "A prompt that is longer than two blocks"
    async with node("both") as daemon:
        await ask(daemon, prompt, cache_salt="mine")
        _, _, err = await finished("generate", prompt, "--raw", "--url", daemon.url, "--cache-salt=mine")
    assert "39 in (32 reused from the prefix cache), 256 out" in err


async def test_a_daemon_that_cannot_start_ends_the_command_with_its_error():
    status, out, err = await finished("generate", "Hi", "--engine=sim", "--device=cuda:7")
    assert (status, out, "Traceback" in err) == (1, "", False)
    assert re.fullmatch(r"Error: \w+-0 cannot start: the sim engine runs on the CPU.*", err.splitlines()[-1])


async def test_up_serves_on_its_share_of_the_cores_until_ctrl_c(tmp_path):
    port, control = free_port(), f"--set=node.control_port={free_port()}"
    url = f"http://127.0.0.1:{port}"

    async def healthy():
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with aiohttp.request("GET", f"{url}/health") as response:
                return response.status == 200

    async with command("up", f"--model={tiny_model(tmp_path)}", f"--port={port}", control) as up:
        await until(healthy)
        nodes = await nodes_of(client := pdmesh.Client(url))
        assert {name: each["state"] for name, each in nodes.items()} == {
            "decode-0": "ready",
            "prefill-0": "ready",
        }
        assert (await ask(client, "Hello", ignore_eos=True)).handoff.nbytes > 0
        await idle(client)
        children = living(up.pid)
        assert children == {each["pid"] for each in nodes.values()}
        if len(os.sched_getaffinity(0)) > 1 and _cpu_quota() >= len(os.sched_getaffinity(0)):
            assert not set.intersection(*map(os.sched_getaffinity, children))
        assert [len(listening_ports(pid)) for pid in (up.pid, *children)] == [2, 3, 3]
        assert [has_torch(pid) for pid in (up.pid, *children)] == [False, True, True]
        up.send_signal(signal.SIGINT)
        assert await up.wait() == 0
        assert not children & living()
        assert "Traceback" not in (await up.stderr.read()).decode()


@pytest.mark.parametrize(
    ("moment", "number"),
    [("Importing torch", signal.SIGTERM), ("Importing torch", signal.SIGKILL), ("is ready", signal.SIGKILL)],
)
async def test_no_node_outlives_up(moment, number):
    async with command("up", "--engine=sim", "--port=0", "--both=1") as up:
        await says(up, moment)
        children = living(up.pid)
        assert len(children) == 1
        up.send_signal(number)
        await until(lambda: not (children | {up.pid}) & living())


@pytest.mark.parametrize("moment", ["Importing torch", "is ready"])
async def test_serve_ends_at_sigterm(moment):
    async with (
        pdmesh.Router(SIM) as router,
        command(
            "serve", "--engine=sim", "--port=0", "--node-id=[b]%s", f"--router={router.address}"
        ) as serve,
    ):
        assert "[b]%s" in (await says(serve, moment)).string
        serve.terminate()
        assert await serve.wait() == 0
        assert "Traceback" not in (await serve.stderr.read()).decode()
