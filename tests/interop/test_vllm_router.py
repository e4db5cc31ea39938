"""vllm-router in its prefill/decode mode, in front of two pdmesh daemons that have a real model."""

import asyncio
from contextlib import ExitStack

import pytest

import pdmesh
from tests.http.calls import CHAT, events_of, fetch
from tests.interop.programs import KEY, PDMESH, healthy, program, started
from tests.mesh.meshes import GREEDY, idle, status_of
from tests.models import greedy, reference_model, tiny_model, tiny_tokenizer
from tests.relay import free_port

pytestmark = pytest.mark.interop

SETTINGS = ("node.control_port=0", "node.data_port=0", "cache.blocks=64", "model.threads=1")
NO_LAPSE = "transfer.lease_seconds=3600"  # so that only a release can free a block
GUARDS = {"PDMESH_SECRET": "the mesh's secret", "PDMESH_API_KEY": KEY}
HEADERS = {"Content-Type": "application/json"}


async def test_answers_are_exact_kv_moves_and_no_block_stays_held(tmp_path):
    model, tokenizer = tiny_model(tmp_path / "tiny"), tiny_tokenizer()
    with ExitStack() as stack:
        starting = []
        for role in ("prefill", "decode"):
            flags = ["--role", role, "--model", model, "--dtype", "float32", "--port", port := free_port()]
            flags += [f"--set={setting}" for setting in (*SETTINGS, NO_LAPSE)]
            process = stack.enter_context(started(*PDMESH, "serve", *flags, **GUARDS))
            starting.append(healthy(process, f"http://127.0.0.1:{port}"))
        urls = await asyncio.gather(*starting)
        flags = ["--vllm-pd-disaggregation", "--prefill", urls[0], "--decode", urls[1]]
        flags += ["--host", "127.0.0.1", "--port", port := free_port(), "--worker-startup-check-interval", 1]
        flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        process = stack.enter_context(started(program("vllm-router"), *flags, OPENAI_API_KEY=KEY))
        router, reference = await healthy(process, f"http://127.0.0.1:{port}"), reference_model(model)

        async def check(path, asked, prompt, stream):
            body = {"model": "tiny", **asked, **GREEDY, "stream": stream}
            status, reply = await fetch(router, path, body, HEADERS)
            assert status == 200, reply
            events = events_of(reply) if stream else [reply]
            choices = [event["choices"][0] for event in events]
            text = "".join(
                c["text"] if "text" in c else c.get("delta", c.get("message"))["content"] for c in choices
            )
            assert text == tokenizer.decode(greedy(reference, prompt, 8), skip_special_tokens=True)
            assert (events[-1]["handoff"]["outcome"], events[-1]["handoff"]["nbytes"] > 0) == ("split", True)

        checks = []
        for number, stream in enumerate((False, True) * 2):
            text = f"{number} was the best of times, " * (1 + 2 * number)
            checks.append(check("/v1/completions", {"prompt": text}, tokenizer.encode(text), stream))
            chat = [{"role": "user", "content": text}, *CHAT[1:]]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            checks.append(check("/v1/chat/completions", {"messages": chat}, prompt, stream))
        await asyncio.gather(*checks)
        # Only the second leg shows this one's fault, since the router rewrites max_tokens for the first.
        body = {"model": "tiny", "prompt": "Hi", "max_tokens": 4, "min_tokens": 5}
        status, reply = await fetch(router, "/v1/completions", body, HEADERS)
        assert (status >= 400, "min_tokens 5 exceeds" in str(reply)) == (True, True), reply

        prefill, decode = (pdmesh.Client(url, api_key=KEY) for url in urls)
        assert (await status_of(decode))["requests"] == {"split": 8, "local": 0, "recomputed": 0}
        assert sum((await status_of(decode))["kv_bytes_read"].values()) > 0
        await idle(prefill)
        await idle(decode)
        assert (await status_of(prefill))["leases_ended"] == {"released": 9, "expired": 0, "cancelled": 0}
