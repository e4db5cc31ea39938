"""OpenAI's routes, and vLLM's two for tokens."""

import asyncio
import functools
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import msgspec
from aiohttp import web
from msgspec.structs import replace

from pdmesh.errors import Error, InvalidRequest, NotFound
from pdmesh.http.bodies import json_response, read_object, send_stream
from pdmesh.http.context import in_context, request_id
from pdmesh.http.errors import Refusal
from pdmesh.http.kv_transfer_params import Leg
from pdmesh.http.prompts import serve_all
from pdmesh.http.replies import ApiReply, ChatCompletion, Completion
from pdmesh.http.requests import ApiRequest, Body, optional, read_call, read_messages, required, without_nulls
from pdmesh.http.unsupported import check_supported
from pdmesh.mesh.node.service import NodeService
from pdmesh.mesh.protocol.http import ModelCard
from pdmesh.mesh.protocol.messages import Chunk, Generate, Model
from pdmesh.mesh.protocol.validation import checked, make_request
from pdmesh.mesh.service import Service
from pdmesh.request import TokenId
from pdmesh.text.tokenizer import Tokenizer, tokenize

CHAT_PATH = "/v1/chat/completions"
INLINE_CHUNKS = 1024  # a longer reply is put together on a thread, or its logprobs would hold up streams


class Api:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.post("/v1/completions", self._complete),
            web.post(CHAT_PATH, self._complete),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
        ]

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": list(map(self._card, self._service.models()))})

    async def _model(self, request: web.Request) -> web.Response:
        return json_response(self._card(await self._served(request.match_info["name"])))

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        service = self._service
        with service.metrics.counting_errors():  # `serve` counts those that come later
            body = without_nulls(await read_object(request))
            leg = Leg(body if isinstance(service, NodeService) else {})  # a router chooses its own pairs
            try:
                call, reply = await self._prepare(request, body, leg)
            except Error:
                if leg.ticket:  # or the prefill node would hold the blocks until the lease lapsed
                    service.decline(leg.ticket)
                raise
        requests = call.requests
        batches = service.serve(requests[0]) if len(requests) == 1 else serve_all(service, requests)
        async with aclosing(batches):
            if call.stream:
                events = _events(batches, reply, call.include_usage)
                return await send_stream(request, "text/event-stream", events)
            chunks = [chunk async for batch in batches for chunk in batch]
        is_short = len(chunks) <= INLINE_CHUNKS
        whole = reply.whole(chunks) if is_short else await asyncio.to_thread(reply.whole, chunks)
        return json_response(leg.ended(whole, chunks[-1].ticket) if leg.is_first else whole)

    async def _prepare(self, request: web.Request, body: Body, leg: Leg) -> tuple[ApiRequest, ApiReply]:
        chat = request.path == CHAT_PATH
        call = read_call(body, chat=chat)
        model = await self._served(optional(body, "model", str, ""))
        requests = [replace(in_context(each, request), model=model.name) for each in call.requests]
        requests, prompts = leg.applied_to(requests), []
        if call.return_token_ids or not call.special:
            for number, each in enumerate(requests):
                tokens = await self._tokens(each, model, call.special)
                requests[number] = replace(each, prompt=tokens, messages=None)
                prompts += [tokens] * each.sampling.n
        kind = ChatCompletion if chat else Completion
        reply = kind(model.name, request_id(request), prompts if call.return_token_ids else None)
        return call._replace(requests=requests), reply

    async def _tokenize(self, request: web.Request) -> web.Response:
        body, model = await self._read(request)
        chat = "messages" in body
        check_supported(body, chat=chat)
        if chat:
            asked = make_request(None, read_messages(body["messages"]), {})
        else:
            asked = Generate(checked("prompt", required(body, "prompt"), str))
        with_texts = optional(body, "return_token_strs", bool)
        tokens = await self._tokens(asked, model, chat or optional(body, "add_special_tokens", bool, True))
        texts = None
        if with_texts:
            text_of = functools.cache((await self._tokenizer()).token_text)
            texts = await asyncio.to_thread(lambda: [text_of(token) for token in tokens])
        return json_response(
            {"count": len(tokens), "max_model_len": model.max_length, "tokens": tokens, "token_strs": texts}
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        body, _ = await self._read(request)
        tokens = checked("tokens", required(body, "tokens"), list[TokenId])
        tokenizer = await self._tokenizer()
        return json_response({"prompt": await asyncio.to_thread(tokenizer.decode, tokens, special=True)})

    async def _read(self, request: web.Request) -> tuple[Body, Model]:
        body = without_nulls(await read_object(request))
        return body, await self._served(optional(body, "model", str, ""))

    async def _tokens(self, asked: Generate, model: Model, special: bool) -> list[int]:
        tokenizer = await self._tokenizer()
        return await tokenize(tokenizer, asked.prompt, asked.messages, model.max_length, special=special)

    async def _tokenizer(self) -> Tokenizer:
        if len(self._service.models()) > 1:
            raise InvalidRequest("this router has several models, so ask one of its nodes for token ids")
        return await self._service.tokenizer()

    async def _served(self, name: str) -> Model:
        service = self._service
        if not service.models():
            await service.wait_ready()
        models = service.models()
        for model in sorted(models, key=lambda model: model.name != name):
            if _answers_to(model, name):
                return model
        served = ", ".join(repr(model.name) for model in models)
        raise NotFound(f"the model {name[:256]!r} is not served here, only {served}")

    def _card(self, model: Model) -> ModelCard:
        return ModelCard(
            id=model.name,
            object="model",
            created=self._started,
            owned_by="pdmesh",
            max_model_len=model.max_length,
            has_chat_template=model.chat,
        )


def _answers_to(model: Model, name: str) -> bool:
    if name in ("", model.name) or model.name == "sim":  # the sim engine stands in for any model
        return True
    if name != os.path.basename(model.name.rstrip("/")):
        return False
    is_like_a_hub_name = model.name.count("/") == 1 and not model.name.startswith(("/", ".", "~"))
    return not is_like_a_hub_name or os.path.isdir(model.name)


async def _events(
    batches: AsyncIterator[list[Chunk]], reply: ApiReply, include_usage: bool
) -> AsyncGenerator[bytes, None]:
    """A failure before the first token is raised, and so gets its own status. A later one is an event."""
    begun = False
    try:
        async for batch in batches:
            events = b"".join(_event(each) for chunk in batch for each in reply.events(chunk, include_usage))
            begun = True
            yield events
    except Exception as error:
        if not begun:
            raise
        yield _event(Refusal.of(error).body())
    yield b"data: [DONE]\n\n"


def _event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)
