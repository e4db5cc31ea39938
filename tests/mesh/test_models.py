"""Real models through a real mesh, against transformers' own `generate`."""

import asyncio
import math
from pathlib import Path

import aiohttp
import pytest
import torch
import transformers

import pdmesh
from pdmesh.config.schema import DEFAULT_MODEL
from pdmesh.text.tokenizer import ModelTokenizer
from tests.launch.processes import command, says
from tests.mesh.meshes import B, ask, checked, node, nodes_of, pair, shows
from tests.models import reference_model, tiny_model

STORY = "Once upon a time, in a small village at the foot of a mountain, there lived an old clockmaker. " * 3
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def one_thread():
    """The two nodes already compute at once, and threads that spin for a busy core are very slow."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield {"model.threads": 1}
    torch.set_num_threads(threads)


async def test_split_greedy_output_equals_transformers(one_thread):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL),
        reference_model(DEFAULT_MODEL),
    )
    story = tokenizer.encode(STORY)
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True)["input_ids"]
    cases = [({"prompt": story[:length]}, story[:length]) for length in (1, B - 1, B, B + 1, 2 * B)]
    cases += [({"prompt": "The sky is"}, tokenizer.encode("The sky is")), ({"messages": CHAT}, chat)]
    shape = model.config
    block_bytes = shape.num_hidden_layers * 2 * shape.num_key_value_heads * shape.head_dim * B * 4

    async with checked(pdmesh.loopback(dtype="float32", settings={"cache.blocks": 32} | one_thread)) as mesh:
        results = await asyncio.gather(*(ask(mesh, **request, max_tokens=10) for request, _ in cases))
        read = sum((await nodes_of(mesh))["decode-0"]["kv_bytes_read"].values())

    for (_, ids), result in zip(cases, results, strict=True):
        inputs = torch.tensor([ids])
        output = model.generate(
            inputs, attention_mask=torch.ones_like(inputs), do_sample=False, max_new_tokens=10
        )
        assert result.tokens == output[0, len(ids) :].tolist()
        assert result.text == tokenizer.decode(result.tokens, skip_special_tokens=True)
        assert (result.handoff.outcome, result.usage.prompt_tokens) == ("split", len(ids))
        assert result.handoff.nbytes == math.ceil(len(ids) / B) * block_bytes
    assert read == sum(result.handoff.nbytes for result in results)
    assert (results[-1].text, results[-1].finish_reason) == ("The capital of France is Paris.", "stop")


async def test_sampled_choices_of_a_real_model_are_the_same_split(tmp_path):
    settings = {"model.engine": "torch", "model.name": tiny_model(tmp_path), "model.dtype": "float32"}
    options = {
        "temperature": 1,
        "seed": 2,
        "n": 3,
        "top_k": 50,
        "repetition_penalty": 1.3,
        "max_tokens": B + 1,
    }
    async with pair(settings, settings) as mesh:
        split, lone = [await ask(each, messages=CHAT, **options) for each in (mesh.router, mesh.decode)]
    assert split == lone
    assert split.handoff.nbytes > 0
    assert split.choices[0] != split.choices[1]


async def test_a_router_tokenises_for_a_real_model_without_torch(tmp_path, monkeypatch):
    settings = {"model.engine": "torch", "model.name": tiny_model(tmp_path)}
    async with command("serve", "--role=router", "--port=0") as router:
        url = (await says(router, r"http://\S+:\d+"))[0]
        async with node("both", settings, url) as daemon, aiohttp.ClientSession() as http:
            asks = [{"prompt": STORY}, {"messages": CHAT}]
            references = [await ask(daemon, **each) for each in asks]
            await shows(pdmesh.Client(url), "both", lambda status: status["state"] == "ready")
            async with http.post(f"{url}/tokenize", json={"prompt": "Hi"}) as response:
                assert response.ok  # so its copy of the tokenizer has come
            for method in ("encode", "render_chat"):
                monkeypatch.setattr(ModelTokenizer, method, None)
            assert [await ask(pdmesh.Client(url), **each) for each in asks] == references
        libraries = await asyncio.to_thread(Path(f"/proc/{router.pid}/maps").read_text)
    assert "tokenizers" in libraries
    assert "libtorch" not in libraries
