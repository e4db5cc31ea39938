"""What the tests ask of real vLLM servers, and what they read from those servers' metrics."""

import contextlib
import http.client
import itertools
import json
import random
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

from tests.vllm.servers import BLOCK, until

seeds = itertools.count()


def is_idle(server):
    figure = server.metrics()
    gauges = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting", "pdmesh_leases")
    return not any(map(figure, gauges))


@contextlib.contextmanager
def rising(server, by, name, **labels):
    """A figure of the server's rises by exactly so much."""
    before = server.metrics()(name, **labels)
    yield
    until(lambda: server.metrics()(name, **labels) - before >= by, f"{name} {labels} to rise by {by}")
    risen = server.metrics()(name, **labels) - before
    assert risen == by, f"{name} {labels} rose by {risen}, not {by}"


def transferring(server, tokens):
    return rising(server, tokens, "prompt_tokens_by_source_total", source="external_kv_transfer")


def ending(server, outcome, leases=1):
    return rising(server, leases, "pdmesh_leases_ended_total", outcome=outcome)


def question(length=100, **fields):
    """One that no server has seen."""
    prompt = random.Random(next(seeds)).choices(range(2, 320), k=length)
    return {"prompt": prompt, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True, **fields}


def answer(program, body, params=None, **options):
    reply = program.post({**body, "kv_transfer_params": params} if params else body, **options)
    return [choice["token_ids"] for choice in reply["choices"]]


def unsplit(server, body, **options):
    """A salt of its own keeps the run out of the prefix cache that the split one uses."""
    return answer(server, {**body, "cache_salt": f"unsplit-{next(seeds)}"}, **options)


def one_token(server, prompt, **params):
    """The `kv_transfer_params` that come back for these."""
    return server.post({"prompt": prompt, "max_tokens": 1, "kv_transfer_params": params})[
        "kv_transfer_params"
    ]


def description(server):
    return one_token(server, [1], pdmesh_describe=True)["pdmesh_server"]


@contextlib.contextmanager
def in_a_room(prefill, body, prefix=None):
    """Run prefill's leg as a node does, and meanwhile yield the body of decode's."""
    room = {"pdmesh_room": secrets.token_hex(16), "pdmesh_wait": 120}
    first = {**(prefix or {}), "do_remote_decode": True, **room}
    second = {"do_remote_prefill": True, "pdmesh_card": description(prefill)["card"], **room}
    with ThreadPoolExecutor(1) as pool:
        leg = pool.submit(prefill.post, {**body, "max_tokens": 1, "kv_transfer_params": first})
        yield {**body, "kv_transfer_params": second}
        leg.result()


@contextlib.contextmanager
def stopped(server):
    server.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.signal(signal.SIGCONT)


@contextlib.contextmanager
def abandoned(server, body):
    """Send a request, and hang up at the end without reading its answer."""
    request = json.dumps({**body, "model": "model"})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
        client.request("POST", "/v1/completions", request, {"Content-Type": "application/json"})
        yield


def abort_in_mid_load(prefill, decode, body, transport="shm"):
    """Over shm a ticket's load needs nothing of a stopped prefill. A room's must call it, and so waits."""
    if transport == "tcp":
        leg = {**body, "kv_transfer_params": prefill.prefill(body)}
    else:
        with in_a_room(prefill, body) as leg:
            pass
    with stopped(prefill):
        with abandoned(decode, leg):
            until(lambda: decode.metrics()("kv_cache_usage_perc"), "the load to begin")
        until(lambda: is_idle(decode), "decode to free its blocks while prefill is still stopped")


def possible_hits(prompts):
    """The tokens that one cache would have found, of prompts that came one at a time."""
    prefixes = [tuple(prompt[:end]) for prompt in prompts for end in range(BLOCK, len(prompt), BLOCK)]
    return BLOCK * (len(prefixes) - len(set(prefixes)))


def check_at_rest(*servers):
    """Every server that is still alive comes to hold no block, and none has raised."""
    for server in servers:
        if server.process.poll() is None:
            until(lambda server=server: is_idle(server), f"{server.log} to hold nothing")
        assert "Traceback" not in server.log.read_text().partition("Application startup complete")[2]
