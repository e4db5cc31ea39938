"""The Kubernetes manifests, the systemd unit and the Dockerfile, against their schemas and the real CLI."""

import configparser
import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from pdmesh.cli import main
from pdmesh.config.sources import from_environment
from pdmesh.integrations.options import AdapterOptions, OptionSource
from pdmesh.launch.process import GRACE_SECONDS
from pdmesh.launch.servers.commands import PDMESH_CONNECTOR
from pdmesh.launch.servers.flags import EngineFlags
from pdmesh.mesh.protocol.discovery import DaemonAddress
from pdmesh.mesh.service import Ports

ROOT = Path(__file__).parents[2]
UNIT = ROOT / "configs/systemd/pdmesh@.service"
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
FIELDS = {"metadata.name": "pod-0", "status.podIP": "10.0.0.7"}


def manifests(engine=None):
    """An engine's folder replaces some of the others."""
    files = [*ROOT.glob("configs/kubernetes/*.yaml"), *ROOT.glob(f"configs/kubernetes/{engine}/*.yaml")]
    found = [each for path in files for each in yaml.safe_load_all(path.read_text())]
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


@pytest.fixture
def config_of(monkeypatch):
    """The settings of the daemon that `pdmesh serve` makes from these words and variables."""

    def run(words, variables):
        made = []
        monkeypatch.setattr("pdmesh.launch.process.start_logging", lambda *_: None)
        monkeypatch.setattr("pdmesh.launch.process.serve", lambda daemon, *_: made.append(daemon))
        for name, value in variables.items():
            assert not name.startswith("PDMESH_") or list(from_environment({name: value})), "it is ignored"
            monkeypatch.setenv(name, value)
        main(words, standalone_mode=False)
        return made[0].config

    return run


def started_with(container, found, folder):
    """A container's words and variables, with its Secret in `folder`."""
    variables = dict(found["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"])
    for each in container["env"]:
        field = each.get("valueFrom", {}).get("fieldRef")
        variables[each["name"]] = (
            FIELDS[field["fieldPath"]] if field else each.get("value", "from the Secret")
        )
    mount = next(each["mountPath"] for each in container["volumeMounts"] if each["name"] == "secret")
    (folder / "secret").write_text("the mesh's secret")
    variables = {name: value.replace(mount, str(folder)) for name, value in variables.items()}
    words = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in container["args"]]
    return words, variables


@pytest.mark.parametrize(
    ("role", "engine"),
    [("router", None), ("prefill", None), ("decode", None), ("prefill", "vllm"), ("decode", "vllm")],
)
def test_a_deployment_fits_the_daemon_that_it_runs(role, engine, config_of, tmp_path):
    found = manifests(engine)
    template = found["Deployment", f"pdmesh-{role}"]["spec"]["template"]
    pod, containers = template["spec"], template["spec"]["containers"]
    container = containers[0]
    config = config_of(*started_with(container, found, tmp_path))
    assert (config.node.role, config.node.advertise, config.node.insecure) == (role, "10.0.0.7", False)
    assert (config.security.secret, config.security.api_key) == ("the mesh's secret", "from the Secret")
    assert container["image"].endswith(
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    )
    ports = Ports.of(config.node)._asdict()
    if role == "router" or engine:
        del ports["data"]
    assert {each["name"]: each["containerPort"] for each in container["ports"]} == ports
    assert container["livenessProbe"]["httpGet"] == {"path": "/live", "port": "http"}
    assert container["readinessProbe"]["httpGet"] == {"path": "/health", "port": "http"}
    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"] if role == "router" else 0
    assert pod["terminationGracePeriodSeconds"] > pause + config.node.drain_seconds + GRACE_SECONDS

    headless = found["Service", "pdmesh-routers"]["spec"]
    assert (headless["clusterIP"], headless["publishNotReadyAddresses"]) == ("None", True)
    for service in (headless, found["Service", "pdmesh"]["spec"]):
        assert (service["selector"].items() <= template["metadata"]["labels"].items()) == (role == "router")
    if role != "router":
        [router] = config.node.routers
        assert str(DaemonAddress(router)) == f"pdmesh-routers:{ports['control']}"
        assert containers[-1]["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert (config.model.device == "cuda") == ("nvidia.com/gpu" in container["resources"]["limits"])


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_server_fits_its_sidecar(role, config_of, tmp_path):
    found = manifests("vllm")
    node, server = found["Deployment", f"pdmesh-{role}"]["spec"]["template"]["spec"]["containers"]
    config = config_of(*started_with(node, found, tmp_path))
    words, variables = started_with(server, found, tmp_path)
    flags = EngineFlags(words)
    assert config.model.upstream == f"http://{flags.value('--host')}:{flags.value('--port')}"
    assert flags.gpus() == server["resources"]["limits"]["nvidia.com/gpu"]
    assert flags.kv_transfer().items() >= PDMESH_CONNECTOR.items()
    options = AdapterOptions.read(
        OptionSource("", "", "VLLM_HOST_IP"), flags.kv_transfer()["kv_connector_extra_config"], variables
    )
    assert (options.advertise.host, options.secrets) == ("10.0.0.7", (config.security.secret,))
    events = json.loads(flags.value("--kv-events-config"))
    for endpoint in (events["endpoint"], events["replay_endpoint"]):
        mount = {"name": "events", "mountPath": str(Path(endpoint.removeprefix("ipc://")).parent)}
        assert mount in node["volumeMounts"]
        assert mount in server["volumeMounts"]
    assert f":{config.node.port}/live" in server["lifecycle"]["preStop"]["exec"]["command"][-1]


@pytest.mark.system
@pytest.mark.parametrize("engine", [None, "vllm"])
@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_manifests_meet_the_kubernetes_schemas(version, engine):
    from kubernetes_validate.utils import ValidationError, validate

    found = manifests(engine)
    assert {validate(each, version, strict=True) for each in found.values()} == {version}
    for right, wrong in (('"livenessProbe"', '"livenesProbe"'), ('"replicas": 2', '"replicas": "two"')):
        broken = json.loads(json.dumps(found["Deployment", "pdmesh-decode"]).replace(right, wrong))
        with pytest.raises(ValidationError):
            validate(broken, version, strict=True)


def test_the_unit_runs_a_daemon_and_waits_for_its_drain(config_of, tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(UNIT)
    service = unit["Service"]
    (tmp_path / service["LoadCredential"].partition(":")[0]).write_text("the mesh's secret")
    line = service["ExecStart"].replace("/etc/pdmesh/%i", f"{ROOT}/configs/decode")
    line = line.replace("${CREDENTIALS_DIRECTORY}", str(tmp_path))
    config = config_of(shlex.split(line)[1:], {})
    assert (config.node.role, config.security.secret) == ("decode", "the mesh's secret")
    page = (ROOT / "docs/operate/deploy.md").read_text()
    assert (
        f'"PDMESH_API_KEY=$(cat api-key)" > {service["EnvironmentFile"]})' in page
    )  # and it is not optional
    assert int(service["TimeoutStopSec"]) > config.node.drain_seconds + GRACE_SECONDS


@pytest.mark.system
def test_systemd_accepts_the_unit(tmp_path):
    def complaints(text):
        (tmp_path / UNIT.name).write_text(text.replace("/opt/pdmesh/bin", str(Path(sys.executable).parent)))
        command = ["systemd-analyze", "verify", tmp_path / "pdmesh@decode.service"]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, [line for line in done.stderr.splitlines() if "pdmesh" in line]

    assert complaints(UNIT.read_text()) == (0, [])
    assert complaints(UNIT.read_text().replace("LimitMEMLOCK", "LimitMEMLOK"))[1]


@pytest.mark.parametrize("path", ["Dockerfile", "configs/vllm.Dockerfile"])
def test_a_dockerfile_copies_real_files_that_the_build_context_has(path):
    lines = re.findall(r"^COPY (.*) \S+$", (ROOT / path).read_text(), re.M)
    copied = {name for line in lines for name in line.split()}
    assert all((ROOT / name).exists() for name in copied)
    assert copied | {"constraints.txt"} == set(
        re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    )


def test_the_dockerfile_names_real_extras_flags_and_ports(config_of):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"/src\[(.*)\]", DOCKERFILE)[1].split(",")) <= set(extras)
    config = config_of(json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.M)[1]), {})
    assert re.search(r"^EXPOSE (.*)", DOCKERFILE, re.M)[1].split() == list(map(str, Ports.of(config.node)))
