"""A hand-off inside vLLM over TCP: PdmeshConnector against NixlConnector, default and tuned.

Run it with the Python of `tests/vllm/setup`, under benchmarks/isolated. The model has Llama 3 8B's KV,
128 KiB a token, and next to no other weights. Prefill answers from its prefix cache, and decode has none.
Each pair is timed idle, and then while both of its servers compute other requests.
"""

import argparse
import contextlib
import itertools
import os
import signal
import statistics
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.transfer.engines import SEGMENTS, SHAPE, TOKEN_BYTES, UCX, print_table
from tests.models import tiny_model
from tests.relay import free_port
from tests.vllm.servers import BLOCK, Server, pdmesh_config, until

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
NO_POOL = {"kv_connector_extra_config": {"num_threads": 0}}
# By name: the connector and its environment.
CONTENDERS = {
    "pdmesh": (pdmesh_config(transport="tcp"), {}),
    "NIXL, default": (NIXL, UCX),
    "NIXL, tuned": (NIXL, UCX | SEGMENTS),
    "NIXL, tuned, no thread pool": (NIXL | NO_POOL, UCX | SEGMENTS),
}
# The metrics in which a connector times its own transfers, and counts their bytes.
FIGURES = {
    "PdmeshConnector": ("pdmesh_load_seconds", "pdmesh_loaded_bytes_total"),
    "NixlConnector": ("nixl_xfer_time_seconds", "nixl_bytes_transferred_sum"),
}
# From a request's arrival in decode's scheduler until it may run. No connector has a hand in this clock.
WAIT = "request_queue_time_seconds"
# What busy servers do meanwhile: prefill computes one new prompt after another, and decode writes streams.
OTHER_CLIENTS, OTHER_PROMPT_TOKENS = 2, 128
STREAMS, STREAM_TOKENS = 4, 1024


class Pair:
    def __init__(self, stack: contextlib.ExitStack, name: str, model: str, folder: Path, tokens: int) -> None:
        config, environment = CONTENDERS[name]
        self.own_clock, self.moved = FIGURES[config["kv_connector"]]
        flags = ("--dtype", "bfloat16", "--max-model-len", max(tokens, STREAM_TOKENS) + BLOCK)
        flags += ("--kv-cache-memory-bytes", (2 * tokens + STREAMS * STREAM_TOKENS) * TOKEN_BYTES)
        self._salts = itertools.count()

        def server(role: str, *more: str) -> Server:
            ports = {
                "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
                "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
            }
            log = folder / f"{name} {role}"
            return stack.enter_context(
                Server(model, config, log, *flags, *more, environment=environment | ports)
            )

        self.prefill, self.decode = server("prefill"), server("decode", "--no-enable-prefix-caching")
        for each in (self.prefill, self.decode):
            each.wait_until_up()

    def share_all_cores(self) -> None:
        """On a CPU, NixlConnector pins its worker to one core."""
        for server in (self.prefill, self.decode):
            parent = psutil.Process(server.process.pid)
            for process in (parent, *parent.children(recursive=True)):
                for thread in process.threads():
                    with contextlib.suppress(ProcessLookupError):
                        os.sched_setaffinity(thread.id, os.sched_getaffinity(0))

    def signal(self, number: int) -> None:
        self.prefill.signal(number)
        self.decode.signal(number)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Inside the block, neither server is ever without a request to compute."""
        done = threading.Event()

        def prompt() -> None:
            while not done.is_set():
                salt = str(next(self._salts))
                self.prefill.post({"prompt": [2] * OTHER_PROMPT_TOKENS, "max_tokens": 1, "cache_salt": salt})

        body = {"model": "model", "prompt": [2], "max_tokens": STREAM_TOKENS, "ignore_eos": True}
        with ThreadPoolExecutor() as threads, contextlib.ExitStack() as streams:
            streams.callback(done.set)
            clients = [threads.submit(prompt) for _ in range(OTHER_CLIENTS)]
            for _ in range(STREAMS):
                streams.enter_context(self.decode.open("/v1/completions", {**body, "stream": True}))
            until(lambda: self.decode.metrics()("num_requests_running") == STREAMS, "the streams")
            yield
        for client in clients:
            client.result()
        until(lambda: not self.decode.metrics()("num_requests_running"), "the streams' end")

    def transfer(self, tokens: int) -> tuple[float, float]:
        """Seconds, by vLLM's clock and by the connector's own."""
        # Two tokens in the last block: both connectors move all of it, and prefill computes next to nothing.
        length = tokens - BLOCK + 2
        body = {"prompt": [2 + number % 300 for number in range(length)], "max_tokens": 1}
        before = after = self.decode.metrics()
        self.decode.post({**body, "kv_transfer_params": self.prefill.prefill(body)})

        def rise(name: str, **labels: str) -> float:
            return after(name, **labels) - before(name, **labels)

        def reported() -> bool:
            nonlocal after
            after = self.decode.metrics()
            return bool(rise(f"{WAIT}_count") and rise(f"{self.own_clock}_count"))

        until(reported, "decode's figures")
        assert rise("prompt_tokens_by_source_total", source="external_kv_transfer") >= length - 1
        assert rise(f"{WAIT}_count") == 1, "a stream has ended: lower --repeats"
        assert rise(self.moved) == tokens * TOKEN_BYTES
        return rise(f"{WAIT}_sum"), rise(f"{self.own_clock}_sum")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments = parser.parse_args()
    if any(tokens < BLOCK or tokens % BLOCK for tokens in arguments.tokens):
        parser.error(f"--tokens must be multiples of {BLOCK}")
    cases = [(busy, tokens) for busy in (False, True) for tokens in arguments.tokens]
    samples = {name: {case: [] for case in cases} for name in arguments.contenders}

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model = tiny_model(Path(folder, "model"), max_position_embeddings=1 << 17, **SHAPE)
        pairs = {}
        for name in arguments.contenders:
            pair = pairs[name] = Pair(stack, name, model, Path(folder), max(arguments.tokens))
            pair.transfer(min(arguments.tokens))  # it connects, and starts whatever threads it needs
            pair.share_all_cores()
            pair.transfer(max(arguments.tokens))
            pair.signal(signal.SIGSTOP)  # an idle pair may spin
            print(f"{name} is up", file=sys.stderr)
        for _ in range(arguments.rounds):
            for name, pair in pairs.items():
                pair.signal(signal.SIGCONT)
                for busy, tokens in cases:
                    with pair.busy() if busy else contextlib.nullcontext():
                        taken = [pair.transfer(tokens) for _ in range(1 + arguments.repeats)]
                    samples[name][busy, tokens] += taken[1:]
                pair.signal(signal.SIGSTOP)

    for clock, title in enumerate(("Wait, ms", "Own clock, ms")):
        medians = {
            name: [statistics.median(sample[clock] for sample in taken[case]) * 1e3 for case in cases]
            for name, taken in samples.items()
        }
        titles = [f"{'Busy' if busy else 'Idle'}, {tokens * TOKEN_BYTES >> 20} MiB" for busy, tokens in cases]
        print_table(title, titles, medians, "The best NIXL")


if __name__ == "__main__":
    main()
