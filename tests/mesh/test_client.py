"""`generate` and `Client`, given good input and bad."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

import pdmesh
from tests.mesh.meshes import ask, node
from tests.relay import free_port


async def test_a_client_reaches_a_node_by_either_address_in_a_block_or_not():
    async with node("both") as daemon:
        expected = await ask(daemon, "Hello")
        for address in (
            daemon.address,
            daemon.url,
            daemon.url.removeprefix("http://"),
            f"{daemon.url.upper()}/v1/",
        ):
            assert await ask(pdmesh.Client(address), tuple(b"Hello")) == expected
            async with pdmesh.Client(address) as client:
                assert await ask(client, "Hello", top_p=None) == expected
                assert await client.status() == await daemon.status()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": None}, "either a prompt or messages"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "either a prompt or messages"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": [1, -1]}, r"prompt\[1\]"),
        ({"prompt": [257]}, "outside the vocabulary"),
        ({"prompt": "\ud800"}, "prompt is not valid"),
        ({"prompt": "x" * 100}, "maximum length of 64"),
        ({"prompt": "x" * 20000}, "20000 characters"),
        ({"prompt": None, "messages": []}, "messages is not valid"),
        ({"prompt": None, "messages": [{"role": "user"}]}, r"messages\[0\] has no 'content'"),
        ({"max_token": 3}, "unknown option 'max_token'; did you mean 'max_tokens'"),
        ({"max_tokens": 0}, "max_tokens is not valid"),
        ({"max_tokens": True}, "max_tokens is not valid"),
        ({"temperature": float("nan")}, "temperature is not valid"),
        ({"seed": 2**64}, "seed is not valid"),
        ({"stop": ""}, "stop is not valid"),
        ({"cache_salt": ""}, "cache_salt is not valid"),
        ({"peer": "localhost"}, "peer must be a node's control address, and 'localhost' has no port"),
        ({"peer": 8001}, "peer is not valid"),
        ({"logit_bias": {"a": 1}}, "logit_bias is not valid"),
    ],
)
async def test_a_bad_request_names_its_cause(arguments, message):
    async with node("both", {"model.max_length": 64}) as daemon:
        with pytest.raises(pdmesh.InvalidRequest, match=message):
            await ask(pdmesh.Client(daemon.address), **{"prompt": "Hello"} | arguments)


async def test_an_address_that_leads_to_no_daemon():
    for address in ("https://127.0.0.1:1", "localhost", "http://"):
        with pytest.raises(pdmesh.ConfigError):
            pdmesh.Client(address)
    with pytest.raises(pdmesh.Unavailable, match="cannot reach"):
        await pdmesh.Client(f"http://127.0.0.1:{free_port()}").status()
    async with Server(web.Application()) as other:
        with pytest.raises(pdmesh.Unavailable, match="is not a pdmesh daemon"):
            await pdmesh.Client(f"http://127.0.0.1:{other.port}").status()
