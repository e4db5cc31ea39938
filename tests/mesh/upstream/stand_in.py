"""A stand-in for a vLLM server with pdmesh's adapter, which a test can stop at any token.

It serves the cases that a real one cannot be made to show on cue. tests/vllm/test_mesh.py has the real ones.
A token is a byte, and every prompt is continued with ANSWER. No KV moves.
"""

import asyncio
import contextlib
import json

import msgspec
import zmq
import zmq.asyncio
from aiohttp import web

from tests.relay import free_port

ANSWER = "Once upon a time, 世界 said: STOP. And all went on."
BLOCK = 32
MARK = 1  # ends every prompt that is given as text
METRICS = """\
vllm:cache_config_info{{block_size="32",cache_dtype="auto",engine="0",num_gpu_blocks="100"}} 1.0
vllm:num_requests_running{{engine="0"}} {running}
vllm:num_requests_waiting{{engine="0"}} {waiting}
vllm:kv_cache_usage_perc{{engine="0"}} 0.25
vllm:{connector}_leases{{engine="0"}} 0.0
"""


def tokens_of(body):
    if isinstance(body.get("prompt"), list):
        return body["prompt"]
    text = body.get("prompt") or "".join(str(each["content"]) for each in body["messages"])
    return [*text.encode(), MARK]


class StandIn:
    """`rooms` is shared by the servers that can reach each other."""

    def __init__(self, rooms, *, weights="w1", layout="l1", connector="pdmesh", key=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.kv = {"weights": weights, "layout": layout}
        self.adapters = []
        self.requests = []  # the bodies of generations
        self.headers = []
        self.open = 0
        self.waiting = 0
        self.stop_at = None  # it generates no more than so many tokens, until `go_on`
        self.break_at = None  # its next stream simply ends after so many tokens
        self.status = 200  # of every generation
        self.load_error = None
        self.hung = False
        self._rooms, self._connector, self._key = rooms, connector, key
        self._moving = asyncio.Event()
        self._runner = None
        self._batches = []

    async def start(self):
        self._context = zmq.asyncio.Context()
        self._publisher, self._replayer = self._context.socket(zmq.PUB), self._context.socket(zmq.ROUTER)
        ports = [each.bind_to_random_port("tcp://127.0.0.1") for each in (self._publisher, self._replayer)]
        source = dict(
            zip(("endpoint", "replay_endpoint"), (f"tcp://*:{port}" for port in ports), strict=True)
        )
        self._replaying = asyncio.create_task(self._replay())
        replies = {
            **self._own_routes(source),
            "/v1/models": lambda: {
                "data": [
                    {"id": "model", "root": "/weights", "max_model_len": 3000},
                    *({"id": name, "parent": "model"} for name in self.adapters),
                ]
            },
        }

        async def get(request):
            if self._key and request.headers.get("Authorization") != f"Bearer {self._key}":
                raise web.HTTPUnauthorized
            if request.path == "/metrics":
                return web.Response(
                    text=METRICS.format(running=self.open, waiting=self.waiting, connector=self._connector)
                )
            if request.path == "/health_generate":
                return web.Response(status=503 if self.hung else 200)
            return web.json_response(replies[request.path]())

        app = web.Application(client_max_size=1 << 26)
        app.add_routes([web.get(path, get) for path in (*replies, "/metrics", "/health_generate")])
        app.add_routes([web.post("/{path:.*}", self._post)])
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.001)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    def _own_routes(self, source):
        return {"/version": lambda: {"version": "0.35.0"}, "/kv_event_sources": lambda: {"0": source}}

    def _transfer_params(self, body):
        return body.get("kv_transfer_params") or {}

    async def kill(self):
        if runner := self._runner:
            self._runner = None
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()
            self._replaying.cancel()
            self._context.destroy(0)
            self._batches = []

    def go_on(self):
        self.stop_at = None
        self._moving.set()

    async def publish(self, *events):
        self._batches.append(msgspec.msgpack.encode([0.0, events]))
        await self._publisher.send_multipart([b"", (len(self._batches) - 1).to_bytes(8), self._batches[-1]])

    async def cache(self, text):
        tokens = list(text.encode())[: len(text) // BLOCK * BLOCK]
        hashes = [hash(text[: end + BLOCK]) for end in range(0, len(tokens), BLOCK)]
        await self.publish(
            {"type": "BlockStored", "block_hashes": hashes, "token_ids": tokens, "block_size": BLOCK}
        )

    async def _replay(self):
        while True:
            client, _, start = await self._replayer.recv_multipart()
            for number, batch in list(enumerate(self._batches))[int.from_bytes(start) :]:
                await self._replayer.send_multipart([client, b"", b"", number.to_bytes(8), batch])
            await self._replayer.send_multipart([client, b"", b"", (-1).to_bytes(8, signed=True), b""])

    async def _post(self, request):
        body = await request.json()
        params = self._transfer_params(body)
        if request.path == "/tokenize":
            return web.json_response({"tokens": tokens_of(body)})
        if request.path == "/detokenize":
            return web.json_response({"prompt": bytes(body["tokens"]).decode(errors="replace")})
        if params.get("pdmesh_describe"):
            return web.json_response(
                {"kv_transfer_params": {"pdmesh_server": {"card": self.url, "kv": self.kv, "lends": True}}}
            )
        self.requests.append(body)
        self.headers.append(request.headers)
        if self.status != 200:
            return web.json_response(
                {"error": {"message": "as told", "code": self.status}}, status=self.status
            )
        self.open += 1
        try:
            if params.get("do_remote_decode"):
                return await self._prefill(params)
            if room := params.get("pdmesh_room"):
                await self._rooms.setdefault(room, asyncio.Event()).wait()
            load = {"outcome": "split", "transport": "tcp", "nbytes": 7}
            report = {
                "pdmesh_load": {"outcome": "recomputed", "error": self.load_error}
                if self.load_error
                else load
            }
            answer = self._responses if request.path == "/v1/responses" else self._complete
            return await answer(request, body, report if room else None)
        finally:
            self.open -= 1

    async def _pause_at(self, tokens):
        if self.stop_at is not None and tokens >= self.stop_at:
            self._moving.clear()
            await self._moving.wait()

    async def _prefill(self, params):
        await self._pause_at(0)
        if room := params.get("pdmesh_room"):
            self._rooms.setdefault(room, asyncio.Event()).set()
        await self._pause_at(1)  # decode has the KV, and the reply is yet to come
        return web.json_response({"kv_transfer_params": {"do_remote_prefill": True, "ticket": self.url}})

    async def _steps(self, body):
        """Each token, its text and the finish reason. Like vLLM, it holds text back for a stop string."""
        prompt = tokens_of(body)
        done = len(prompt) - 1 - prompt.index(MARK) if MARK in prompt else 0
        rest = ANSWER.encode()[done:][: body.get("max_tokens") or None]
        stop, sent, text = (body.get("stop") or [""])[0], 0, ""
        for count, token in enumerate(rest, 1):
            await self._pause_at(count - 1)
            with contextlib.suppress(UnicodeError):
                text = rest[:count].decode()
            reason = "stop" if stop and stop in text else "length" if count == len(rest) else None
            text = text.partition(stop)[0] if stop else text
            end = len(text) if reason else max(sent, len(text) - max(len(stop) - 1, 0))
            yield token, text[sent:end], reason
            sent = end
            if reason:
                return

    async def _complete(self, request, body, params):
        chat, prompt = "messages" in body, tokens_of(body)
        head = {"id": f"id-{self.port}", "created": self.port, "model": body.get("model", "model")}

        def usage(count):
            return {
                "prompt_tokens": len(prompt),
                "completion_tokens": count,
                "total_tokens": len(prompt) + count,
            }

        if not body.get("stream"):
            steps = [step async for step in self._steps(body)]
            choice = {
                "index": 0,
                "text": "".join(text for _, text, _ in steps),
                "finish_reason": steps[-1][2],
            }
            whole = {"choices": [choice], "usage": usage(len(steps)), "kv_transfer_params": params, "news": 1}
            return web.json_response(head | whole)
        head["object"] = "chat.completion.chunk" if chat else "text_completion"
        response, send = await _stream(request)
        ids = {"prompt_token_ids": prompt} if body.get("return_token_ids") else {}
        if chat:
            await send(
                head | ids | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}
            )
        count = 0
        async for token, text, reason in self._steps(body):
            if count == self.break_at:
                self.break_at = None
                return response
            delta = (
                {"tool_calls": [{"function": {"arguments": text}}]}
                if body.get("tools")
                else {"reasoning" if body.get("reasoning_effort") else "content": text}
            )
            choice = {"index": 0, "finish_reason": reason} | ({"delta": delta} if chat else {"text": text})
            choice |= ({"token_ids": [token]} if ids else {}) | ({} if chat or count else ids)
            await send(head | {"choices": [choice], "kv_transfer_params": params if reason else None})
            count += 1
        if (body.get("stream_options") or {}).get("include_usage"):
            await send(head | {"choices": [], "usage": usage(count)})
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _responses(self, request, body, params):
        response, send = await _stream(request)
        await send({"type": "response.created"})
        async for _, text, _ in self._steps({"prompt": body["input"]}):
            await send({"type": "response.output_text.delta", "delta": text})
        await send({"type": "response.completed", "response": {"kv_transfer_params": params}})
        return response


class SglangStandIn(StandIn):
    """The same behind SGLang's routes, in one `--disaggregation-mode`."""

    def __init__(self, rooms, *, mode):
        super().__init__(rooms)
        self._mode = "null" if mode == "both" else mode

    def _own_routes(self, source):
        arguments = {
            "version": "1.0.1",
            "model_path": "/weights",
            "max_total_num_tokens": 2000,
            "page_size": 1,
            "disaggregation_mode": self._mode,
            "disaggregation_transfer_backend": "mooncake",
            "disaggregation_bootstrap_port": self.port,
            "kv_events_config": json.dumps({"publisher": "zmq", **source}),
        }
        return {
            "/health": dict,
            "/server_info": lambda: arguments,
            "/v1/loads": lambda: {"loads": [{"num_running_reqs": self.open}]},
        }

    def _transfer_params(self, body):
        return {"pdmesh_room": body.get("bootstrap_room"), "do_remote_decode": self._mode == "prefill"}


async def _stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(event):
        name = f"event: {event['type']}\n" if "type" in event else ""
        await response.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    return response, send
