"""The HTTP API of a real mesh, through the official client and through plain requests."""

import asyncio
import codecs
import json

import aiohttp
import openai
import pytest

import pdmesh
from pdmesh.http import server
from tests.mesh.meshes import (
    BLOCK_BYTES,
    FOREVER,
    SIM,
    ask,
    idle,
    node,
    nodes_of,
    pair,
    sim_mesh,
    until,
    warm,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo"}]
STANDARD = {
    "max_tokens": 30,
    "n": 3,
    "temperature": 1.5,
    "top_p": 0.95,
    "seed": 4,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "logit_bias": {"122": 2, "256": 58},
    "stop": ["e ", "ka"],
}
EXTRA = {
    "top_k": 8,
    "min_p": 0.05,
    "repetition_penalty": 1.2,
    "min_tokens": 3,
    "stop_token_ids": [117],
    "ignore_eos": True,
}


@pytest.fixture
async def mesh():
    async with pair() as mesh:
        yield mesh


def client_of(daemon):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(
        base_url=f"{daemon.url}/v1",
        api_key="none",
        max_retries=0,
        http_client=http,
        _strict_response_validation=True,
    )


async def fetch(daemon, path, body=None):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    async with aiohttp.request("GET" if body is None else "POST", daemon.url + path, data=data) as response:
        text = await response.text()
        return response.status, json.loads(text) if response.content_type == "application/json" else text


def texts_of(result):
    choices = sorted(result.choices.items())
    return [("".join(chunk[1] for chunk in chunks), chunks[-1][2]) for _, chunks in choices]


@pytest.mark.parametrize("where", ["router", "decode"])
@pytest.mark.parametrize("chat", [False, True], ids=["completions", "chat"])
async def test_every_option_gives_what_generate_gives(mesh, where, chat):
    asked = {"messages": CHAT} if chat else {"prompt": "Héllo"}
    expected = await ask(mesh.decode, **asked, **STANDARD, **EXTRA)
    async with client_of(getattr(mesh, where)) as client:
        create = client.chat.completions.create if chat else client.completions.create
        options = {"model": "sim", **asked, **STANDARD, "extra_body": EXTRA}
        whole = await create(**options | {"extra_body": EXTRA | {"cache_salt": "so that both are cold"}})
        client._strict_response_validation = chat  # its type for a completion's event wants a finish_reason
        events = [
            each
            async for each in await create(**options, stream=True, stream_options={"include_usage": True})
        ]

    assert [(c.message.content if chat else c.text, c.finish_reason) for c in whole.choices] == texts_of(
        expected
    )
    pieces = [[c for event in events for c in event.choices if c.index == index] for index in range(3)]
    streamed = [
        ("".join(c.delta.content if chat else c.text for c in cs), cs[-1].finish_reason) for cs in pieces
    ]
    assert streamed == texts_of(expected)
    assert not chat or all(
        [c.delta.role for c in cs] == ["assistant"] + [None] * (len(cs) - 1) for cs in pieces
    )
    assert (events[-1].choices, events[-1].usage) == ([], whole.usage)
    assert whole.usage.total_tokens == expected.usage.prompt_tokens + expected.usage.completion_tokens
    assert whole.handoff["outcome"] == ("split" if where == "router" else "local")
    assert len({event.id for event in events}) == 1


async def test_logprobs_in_both_shapes(mesh):
    expected = [chunk[3][0] for chunk in (await ask(mesh.decode, messages=CHAT, logprobs=2)).choices[0]]
    options = {"model": "sim", "temperature": 0}
    async with client_of(mesh.router) as client:
        chat = await client.chat.completions.create(
            messages=CHAT, logprobs=True, top_logprobs=2, max_completion_tokens=8, **options
        )
        prompt = "system: Be brief.\nuser: Héllo\nassistant: "
        plain = (await client.completions.create(prompt=prompt, logprobs=2, max_tokens=8, **options)).choices[
            0
        ]
    for entry, token in zip(chat.choices[0].logprobs.content, expected, strict=True):
        assert (entry.token, entry.logprob, entry.bytes) == (token.text, token.logprob, [token.id])
        assert [(each.token, each.logprob) for each in entry.top_logprobs] == [
            (t.text, t.logprob) for t in token.top
        ]
    assert plain.logprobs.tokens == list(plain.text)
    assert plain.logprobs.token_logprobs == [token.logprob for token in expected]
    assert plain.logprobs.top_logprobs == [{t.text: t.logprob for t in token.top} for token in expected]
    assert plain.logprobs.text_offset == list(range(8))


async def test_ways_to_write_one_request(mesh):
    text = (await ask(mesh.decode, "Hi", max_tokens=16)).text
    noise = {
        "temperature": 0,
        "stop": None,
        "user": "x",
        "echo": False,
        "tools": [],
        "prefill": "127.0.0.1:1",
    }
    bodies = [{"prompt": prompt, **noise} for prompt in ("Hi", ["Hi"], [72, 105], [[72, 105]])]
    for body in [*bodies, codecs.BOM_UTF8 + json.dumps(bodies[0]).encode()]:
        for daemon, nbytes in ((mesh.router, BLOCK_BYTES), (mesh.decode, 0)):
            _, reply = await fetch(daemon, "/v1/completions", body)
            assert (reply["choices"][0]["text"], reply["handoff"]["nbytes"]) == (text, nbytes)
            assert reply["handoff"]["reason"] is None  # nobody dialled the client's "prefill"

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    _, reply = await fetch(mesh.router, "/v1/chat/completions", {"messages": parts, "max_tokens": 8, **noise})
    expected = await ask(mesh.decode, messages=[{"role": "user", "content": "Hi"}])
    assert reply["choices"][0]["message"]["content"] == expected.text


async def test_cached_tokens_follow_the_salt(mesh):
    async with client_of(mesh.router) as client:
        cached = []
        for salt in ("a", "a", "b", None, None):
            options = {"model": "sim", "messages": CHAT, "max_tokens": 2, "extra_body": {"cache_salt": salt}}
            reply = await client.chat.completions.create(**options)
            cached.append(reply.usage.prompt_tokens_details.cached_tokens)
        stream = await client.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        )
        cached.append([event async for event in stream][-1].usage.prompt_tokens_details.cached_tokens)
    assert cached == [0, 32, 0, 0, 32, 32]


async def test_a_client_cannot_name_a_peer(mesh):
    prompt = "A prompt that is longer than one block"
    async with node("both") as owner:
        await warm(owner, prompt)
        for daemon in (mesh.decode, mesh.router):
            body = {"prompt": prompt, "max_tokens": 1, "peer": owner.address}
            _, reply = await fetch(daemon, "/v1/completions", body)
            assert reply["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


BAD = [
    ("", b"{", "not a JSON object"),
    ("", b"[]", "not a JSON object"),
    ("", b'{"prompt": "\xff"}', "not a JSON object"),
    ("", b'{"prompt": "\\ud800"}', "not a JSON object"),
    ("", b'{"x": ' + b"[" * 100_000, "nested too deeply"),
    ("", {}, "prompt is required"),
    ("", {"prompt": 5}, "prompt is not valid"),
    ("", {"prompt": []}, "the prompt is empty"),
    ("", {"prompt": ["a", "b"]}, "several prompts"),
    ("", {"prompt": "a" * 2000, "stream": True}, "can never fit"),
    ("", {"prompt": "a", "n": 129}, "n is not valid"),
    ("", {"prompt": "a", "seed": 2**70}, "seed is not valid"),
    ("", {"prompt": "a", "stream": "yes"}, "stream is not valid"),
    ("", {"prompt": "a", "logit_bias": {"999": 1}}, "outside the vocabulary"),
    ("", {"prompt": "a", "cache_salt": 7}, "cache_salt is not valid"),
    ("", {"prompt": "a", "echo": True}, "echo is not supported"),
    ("chat/", {"prompt": "a"}, "messages is required"),
    ("chat/", {"messages": ["a"]}, "messages[0]"),
    ("chat/", {"messages": [{"content": "a"}]}, "messages[0] has no 'role'"),
    ("chat/", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
    ("chat/", {"messages": CHAT, "top_logprobs": 2}, "needs logprobs"),
]


async def test_a_bad_request_gets_400_and_its_cause(mesh):
    for route, body, cause in BAD:
        status, reply = await fetch(mesh.router, f"/v1/{route}completions", body)
        assert (status, reply["error"]["type"]) == (400, "invalid_request_error"), cause
        assert cause in reply["error"]["message"]


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_other_errors_are_json_too(mesh):
    huge = b" " * (server.MAX_BODY_BYTES + 1)
    for expected, path, body in (
        (404, "/v2", None),
        (405, "/v1/completions", None),
        (413, "/v1/completions", huge),
    ):
        status, reply = await fetch(mesh.router, path, body)
        assert (status, set(reply["error"])) == (expected, {"message", "type", "param", "code"})


async def test_a_full_queue_gets_429():
    settings = {"cache.blocks": 1, "scheduler.max_waiting": 1, "sim.inter_token_latency": FOREVER}
    async with pair(decode=settings) as mesh, client_of(mesh.router) as client:
        options = {"model": "sim", "prompt": "Hello", "max_tokens": 2, "stream": True}
        running = await client.completions.create(**options)
        waiting = asyncio.create_task(client.completions.create(**options))
        await until(lambda: mesh.decode._service.engine.stats().waiting)
        with pytest.raises(openai.RateLimitError) as refusal:
            await client.completions.create(**options)
        assert refusal.value.response.headers["Retry-After"] == "1"
        await running.close()
        await (await waiting).close()


async def test_a_failure_in_mid_stream_is_an_error_event():
    async with pdmesh.Router(SIM) as router, client_of(router) as client:
        async with pdmesh.Node(SIM | {"node.routers": [router.address], "sim.inter_token_latency": FOREVER}):
            await router.joined()
            stream = await client.chat.completions.create(model="sim", messages=CHAT, stream=True)
            await anext(stream)
        with pytest.raises(openai.APIError, match="stage generate"):
            await anext(stream)


async def test_probes_follow_the_nodes():
    async with pdmesh.Router(SIM, nodes=2) as router, client_of(router) as client:
        async with node("decode", router=router.address):
            await until(lambda: nodes_of(router))
            assert (await fetch(router, "/live"))[0] == 200
            assert (await fetch(router, "/health"))[0] == 503
            with pytest.raises(openai.InternalServerError, match="1 of 2 nodes are ready"):
                await client.completions.create(model="sim", prompt="Hello")
            async with node("prefill", router=router.address):
                await router.joined()
                assert await fetch(router, "/status") == (200, await router.status())
                assert [model.id async for model in client.models.list()] == ["sim"]
            assert (await fetch(router, "/health"))[0] == 200

        async def unhealthy():
            return (await fetch(router, "/health"))[0] == 503

        await until(unhealthy)


async def test_a_client_that_never_reads_delays_nobody_and_is_dropped(monkeypatch):
    monkeypatch.setattr(server, "STALL_SECONDS", 0.5)
    async with sim_mesh({"cache.blocks": 2048}) as mesh:
        body = json.dumps({"messages": CHAT, "n": 16, "logprobs": True, "top_logprobs": 20, "stream": True})
        reader, writer = await asyncio.open_connection(*mesh.url.removeprefix("http://").split(":"))
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(f"{head}{body}".encode())
        await reader.readline()
        assert len((await ask(mesh, "Hello")).tokens) == 8
        await idle(mesh)
        assert b"[DONE]" not in await reader.read()
        writer.close()
