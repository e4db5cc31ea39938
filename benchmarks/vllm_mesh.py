"""The mesh over real vLLM servers, against vllm-router over the same servers.

    python -m benchmarks.vllm_mesh [hits] [overhead] [wait]

Run it with the Python of `tests/vllm/setup`, under benchmarks/isolated. All servers have PdmeshConnector.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.transfer.engines import SHAPE, TOKEN_BYTES
from benchmarks.transfer.vllm_hooks import REPLIED_AT
from tests.models import tiny_model
from tests.relay import free_port
from tests.vllm.clients import possible_hits
from tests.vllm.servers import BIN, BLOCK, Program, Server, pdmesh_config, until

CHAT = "/v1/chat/completions"
POLICIES = ("cache_aware", "sticky_least_loaded", "round_robin")
SYSTEMS, CHATS, TURNS, CLIENTS = 4, 24, 4, 4
CHUNK, CHUNKS = 128, 8
_salts = map(str, itertools.count())


class Fleet(contextlib.ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._logs = (folder / f"{os.urandom(4).hex()}.log" for _ in itertools.count())

    def servers(self, count: int, model: str, *flags: object) -> list[Server]:
        def start() -> Server:
            endpoints = {name: f"tcp://*:{free_port()}" for name in ("endpoint", "replay_endpoint")}
            events = ("--kv-events-config", json.dumps({"enable_kv_cache_events": True, **endpoints}))
            config, hooks = pdmesh_config(transport="tcp"), {"PYTHONPATH": str(Path(__file__).parents[1])}
            server = Server(model, config, next(self._logs), *events, *flags, environment=hooks)
            return self.enter_context(server)

        return [server.wait_until_up() for server in [start() for _ in range(count)]]

    def _daemon(self, *flags: object) -> Program:
        return self.enter_context(
            Program([BIN / "pdmesh", "serve", "--control-port", 0, *flags], next(self._logs))
        )

    def mesh(self, **roles: list[Server]) -> Program:
        router = self._daemon("--role", "router")
        nodes = [
            self._daemon("--role", role, "--engine", "vllm", "--upstream", server.url, "--router", router.url)
            for role, servers in roles.items()
            for server in servers
        ]

        def joined() -> bool:
            with router.open("/status") as reply:
                return [node["state"] for node in json.load(reply)["nodes"]] == ["ready"] * len(nodes)

        router.wait_until_up()
        until(joined, "the nodes")
        return router

    def vllm_router(self, prefills: list[Server], decode: Server, policy: str = "round_robin") -> Program:
        command = [
            *(
                BIN / "vllm-router",
                "--vllm-pd-disaggregation",
                "--decode",
                decode.url,
                "--prefill-policy",
                policy,
            ),
            *(word for server in prefills for word in ("--prefill", server.url)),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        ]
        return self.enter_context(Program(command, next(self._logs))).wait_until_up()


def words(draw: random.Random, count: int) -> str:
    return " ".join("".join(draw.choices("abcdefghijklmnop", k=4)) for _ in range(count))


def run_chats(front: Program, tag: str) -> list[list[int]]:
    """Chats that share system prompts, a turn of each at a time. Returns every prompt's token ids."""
    draw = random.Random(0)
    systems = [f"{number} {tag} {words(draw, 60)}" for number in range(SYSTEMS)]
    chats = [[{"role": "system", "content": draw.choice(systems)}] for _ in range(CHATS)]
    prompts = []

    def ask(messages: list[dict[str, str]]) -> None:
        body = {"messages": messages, "max_tokens": 2, "return_token_ids": True}
        body["user"] = messages[1]["content"]  # the session, for the policies that stick to one
        prompts.append(front.post(body, CHAT)["prompt_token_ids"])

    for _ in range(TURNS):
        for messages in chats:
            messages.append({"role": "user", "content": words(draw, 20)})
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(ask, draw.sample(chats, CHATS)))
        for messages in chats:
            messages.append({"role": "assistant", "content": words(draw, 10)})
    return prompts


def hits(folder: Path) -> None:
    model = tiny_model(folder / "tiny", hidden_size=128, max_position_embeddings=4096)
    print("| Router | Hits | With loans | Busier prefill's share |\n| --- | --- | --- | --- |")
    with Fleet(folder) as fleet:
        *prefills, decode = fleet.servers(
            3, model, "--dtype", "float32", "--kv-cache-memory-bytes", 256 << 20
        )

        def measure(name: str, front: Program) -> None:
            before = [server.metrics() for server in prefills]
            possible = possible_hits(run_chats(front, next(_salts)))
            after = [server.metrics() for server in prefills]

            def rises(metric: str, **labels: str) -> list[float]:
                return [b(metric, **labels) - a(metric, **labels) for a, b in zip(before, after, strict=True)]

            local, asked = sum(rises("prefix_cache_hits_total")), rises("request_success_total")
            share = max(asked) / sum(asked)
            lent = sum(rises("prompt_tokens_by_source_total", source="external_kv_transfer"))
            print(f"| {name} | {local / possible:.2f} | {(local + lent) / possible:.2f} | {share:.2f} |")

        with Fleet(folder) as mesh:
            measure("pdmesh, `cache_aware`", mesh.mesh(prefill=prefills, decode=[decode]))
        for policy in POLICIES:
            with Fleet(folder) as other:
                measure(f"vllm-router, `{policy}`", other.vllm_router(prefills, decode, policy))


@contextlib.contextmanager
def connection_to(front: Program) -> Iterator[http.client.HTTPConnection]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", front.port)) as connection:
        yield connection


def first_token(
    connection: http.client.HTTPConnection, path: str, body: dict[str, object]
) -> tuple[float, float]:
    """When the request was sent, and when its first event came, which a server sends with its first token."""
    data = json.dumps({"model": "model", "max_tokens": 1, "stream": True, "cache_salt": next(_salts), **body})
    began = time.perf_counter()
    connection.request("POST", path, data, {"Content-Type": "application/json"})
    with connection.getresponse() as reply:
        assert reply.status == 200
        assert reply.readline().startswith(b"data: {")
        arrived = time.perf_counter()
        assert b'"error"' not in reply.read()
    return began, arrived


def overhead(folder: Path, repeats: int = 200) -> None:
    model = tiny_model(folder / "tiny", hidden_size=128, max_position_embeddings=4096)
    body = {"messages": [{"role": "user", "content": words(random.Random(0), 50)}]}
    with Fleet(folder) as fleet:
        first, second = fleet.servers(2, model, "--dtype", "float32", "--kv-cache-memory-bytes", 256 << 20)
        fronts = {
            "The server itself": first,
            "A router and one node": fleet.mesh(both=[first]),
            "A router and two nodes, so the prompt is tokenized for placement": fleet.mesh(
                both=[first, second]
            ),
            "Split, by the mesh": fleet.mesh(prefill=[first], decode=[second]),
            "Split, by vllm-router": fleet.vllm_router([first], second),
        }
        connections = {name: fleet.enter_context(connection_to(front)) for name, front in fronts.items()}
        rounds = [
            [first_token(each, CHAT, body) for each in connections.values()] for _ in range(20 + repeats)
        ]
    medians = [statistics.median(b - a for a, b in taken) * 1e3 for taken in zip(*rounds[20:], strict=True)]
    print("| Through | First token, ms | More, ms |\n| --- | --- | --- |")
    for name, median in zip(fronts, medians, strict=True):
        print(f"| {name} | {median:.1f} | {median - medians[0]:.1f} |")


def wait(folder: Path, repeats: int = 9) -> None:
    """The time from prefill's reply to the client's first token, less decode's one step by its own clock."""
    model = tiny_model(folder / "wide", max_position_embeddings=1 << 17, **SHAPE)
    tokens = CHUNK * CHUNKS
    flags = ("--dtype", "bfloat16", "--max-model-len", tokens + BLOCK, "--max-num-batched-tokens", CHUNK)
    flags += ("--middleware", "benchmarks.transfer.vllm_hooks.ReplyClock")
    with Fleet(folder) as fleet:
        prefill, decode = fleet.servers(2, model, *flags, "--kv-cache-memory-bytes", 3 * tokens * TOKEN_BYTES)
        fronts = {
            "The mesh": fleet.mesh(prefill=[prefill], decode=[decode]),
            "vllm-router": fleet.vllm_router([prefill], decode),
        }

        def sample(front: Program) -> tuple[float, float, float]:
            before = decode.metrics()
            with connection_to(front) as connection:
                began, arrived = first_token(connection, "/v1/completions", {"prompt": [2] * tokens})
            with prefill.open(REPLIED_AT) as reply:
                prefilled = json.load(reply)
            after = decode.metrics()
            names = ("pdmesh_loaded_bytes_total", "request_prefill_time_seconds_sum")
            loaded, step = (after(name) - before(name) for name in names)
            assert loaded == tokens * TOKEN_BYTES
            return arrived - began, step, arrived - prefilled - step

        rounds = [[sample(front) for front in fronts.values()] for _ in range(1 + repeats)]
    print("| Behind | First token, ms | Decode's step, ms | Wait left, ms |\n| --- | --- | --- | --- |")
    for name, taken in zip(fronts, zip(*rounds[1:], strict=True), strict=True):
        medians = (statistics.median(each) * 1e3 for each in zip(*taken, strict=True))
        print(f"| {name} | {' | '.join(f'{median:.1f}' for median in medians)} |")


def main() -> None:
    parts = {"hits": hits, "overhead": overhead, "wait": wait}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), help="by default, all")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - parts.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
        print(flush=True)


if __name__ == "__main__":
    main()
