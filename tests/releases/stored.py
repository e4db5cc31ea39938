"""What a release stores, and the steps that both write it and read it back."""

import contextlib
import json
import shutil
import subprocess

import redis

import pdmesh
from tests.releases.surface.commands import run
from tests.waiting import until

BLOCK_SIZE, BLOCKS = 4, 3
PROMPT = [(7 * position + 3) % 32 for position in range(BLOCKS * BLOCK_SIZE + 1)]
SALTS = (None, "tenant \N{GREEK SMALL LETTER ALPHA}")
ENGINES = ("sim", "torch")


def cache_node(engine, folder, tiers):
    """A node of tiny blocks. The torch engine's model is in the release's folder."""
    models = {
        "sim": {"sim.layers": 2, "sim.kv_heads": 2, "sim.head_dim": 4, "model.dtype": "float16"},
        "torch": {"model.name": str(folder / "model"), "model.dtype": "float32", "model.device": "cpu"},
    }
    cache = {"cache.blocks": 32, "cache.block_size": BLOCK_SIZE, "cache.prefetch_seconds": 60}
    return pdmesh.Node({"model.engine": engine, "node.port": 0} | models[engine] | cache | tiers)


async def answers(node):
    """For each salt, the greedy answer and how many of the prompt's tokens some cache had."""
    results = []
    for salt in SALTS:
        stream = node.generate(
            PROMPT, max_tokens=BLOCK_SIZE - 1, temperature=0, ignore_eos=True, logprobs=0, cache_salt=salt
        )
        chunks = [chunk async for chunk in stream]
        tokens = [token for chunk in chunks for token in chunk.logprobs]
        results.append(
            {
                "token_ids": [token.id for token in tokens],
                "logprobs": [token.logprob for token in tokens],
                "cached_tokens": chunks[-1].usage.cached_tokens,
            }
        )
    return results


async def tier_counts(node):
    (status,) = (await node.status())["nodes"]
    return status["tiers"]


def planned(folder):
    """What `pdmesh plan` makes of the release's profile, for requests that never meet."""
    result = run("plan", folder / "trace.jsonl", "--profile", folder / "profile.json", "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@contextlib.asynccontextmanager
async def redis_server(folder):
    """Yield the URL of a real server, and a client of it."""
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    assert program, "install valkey-server or redis-server"
    socket = folder / "store.sock"
    command = [program, "--port", "0", "--unixsocket", socket, "--save", ""]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:  # noqa: ASYNC220
        try:
            await until(socket.exists)
            with redis.Redis(unix_socket_path=str(socket)) as client:
                yield f"unix://{socket}", client
        finally:
            server.kill()
