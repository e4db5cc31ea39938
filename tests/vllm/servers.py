"""Real vLLM servers and vllm-router on loopback, for the tests and the benchmark."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.relay import free_port

BIN = Path(sys.executable).parent
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # even an eager vLLM compiles a few functions, which takes a C++ compiler
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
BLOCK = 32  # tokens
START_SECONDS = 900  # for several at once on two busy cores

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def pdmesh_config(**options):
    return {
        "kv_connector": "PdmeshConnector",
        "kv_connector_module_path": "pdmesh.integrations.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": options,
    }


def until(condition, what, seconds=60, pause=0.1):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what} after {seconds} s"
        time.sleep(pause)


class Program(contextlib.AbstractContextManager):
    """An HTTP server in a process group of its own, whose output goes to `log`."""

    def __init__(self, command, log, environment=None):
        self.log, self.port = log, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        unwanted = ("VLLM_", "PDMESH_", "UCX_", "PYTHONDONTWRITEBYTECODE")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*map(str, command), "--host", "127.0.0.1", "--port", str(self.port)],
                env={**inherited, **ENVIRONMENT, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __exit__(self, *exc_info):
        self.kill()

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.returncode is None:
            self.signal(signal.SIGKILL)
            self.process.wait()

    def wait_until_up(self):
        def up():
            assert self.process.poll() is None, self.log.read_text()[-8000:]
            with contextlib.suppress(OSError), _http.open(f"{self.url}/health", timeout=5):
                return True
            return False

        until(up, self.log, START_SECONDS, pause=0.5)
        return self

    def open(self, path, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        return _http.open(request, timeout=120)

    def post(self, body, path="/v1/completions"):
        with self.open(path, {"model": "model", "temperature": 0, **body}) as reply:
            return json.load(reply)


class Server(Program):
    def __init__(self, model, transfer, log, *flags, environment=None):
        command = [
            *(BIN / "vllm", "serve", model, "--served-model-name", "model", "--enforce-eager"),
            *("--block-size", BLOCK, "--max-num-seqs", 8, "--gpu-memory-utilization", 0.1),
            *("--kv-transfer-config", json.dumps(transfer), *flags),
        ]
        super().__init__(command, log, environment)

    def prefill(self, body):
        """The first leg, as routers send it. Returns the parameters for the second."""
        nulls = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
        params = {"do_remote_decode": True, "do_remote_prefill": False, **nulls}
        leg = {**body, "max_tokens": 1, "min_tokens": 1, "stream": False, "kv_transfer_params": params}
        return self.post(leg)["kv_transfer_params"]

    def metrics(self):
        """A snapshot, as a function that sums the samples with a name and labels."""
        with self.open("/metrics") as reply:
            families = list(text_string_to_metric_families(reply.read().decode()))
        return lambda name, **labels: sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        )


class Router(Program):
    def __init__(self, prefill, decode, log):
        command = [
            *(BIN / "vllm-router", "--vllm-pd-disaggregation", "--prefill", prefill.url),
            *("--decode", decode.url, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        ]
        super().__init__(command, log)
