"""SGLang's routes and fields."""

import secrets
from typing import Literal

from msgspec import Struct

from pdmesh.address import Address
from pdmesh.errors import ProtocolError
from pdmesh.mesh.protocol.relay import CHAT, COMPLETIONS, RESPONSES
from pdmesh.mesh.upstream.server.body import ClientBody, Json
from pdmesh.mesh.upstream.server.client import parse
from pdmesh.mesh.upstream.server.dialect import (
    Dialect,
    EventSource,
    LegPlan,
    ServedModels,
    ServerInfo,
    ServerLoad,
    minor_release,
)


class _ServerArguments(Struct):
    version: str
    model_path: str
    max_total_num_tokens: int
    page_size: int
    disaggregation_mode: Literal["null", "prefill", "decode"]
    disaggregation_transfer_backend: str
    disaggregation_bootstrap_port: int
    dp_size: int = 1
    attn_dp_size: int = 1
    revision: str | None = None
    dtype: str = ""
    kv_cache_dtype: str = ""
    quantization: str | None = None
    kv_events_config: str | None = None

    @property
    def ranks(self) -> int:
        """Each data-parallel rank has a pool, and publishes its own events."""
        return self.dp_size * self.attn_dp_size


class _EventsArguments(Struct):
    publisher: str = "null"
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None


class _Queues(Struct):
    decode_transfer_queue_reqs: int = 0


class _RankLoad(Struct):
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    token_usage: float = 0.0
    disaggregation: _Queues | None = None


class _Loads(Struct):
    loads: list[_RankLoad]


class SglangDialect(Dialect):
    """Whatever the transfer back end, both legs start at once, and meet in a room at prefill."""

    id_paths = (COMPLETIONS,)
    decode_can_prefill = False

    async def describe(self) -> ServerInfo:
        await self._server.fetch("/health")  # which fails until the server has warmed up
        given = await self._server.call("/server_info", _ServerArguments)
        models = (await self._server.call("/v1/models", ServedModels)).data
        if not models:
            raise ProtocolError("the server has no model")
        mode = given.disaggregation_mode
        connector = "" if mode == "null" else given.disaggregation_transfer_backend
        kv = {
            "connector": connector,
            "weights": "@".join(filter(None, (given.model_path, given.revision))),
            "release": minor_release(given.version),
            "dtype": given.dtype,
            "kv_cache_dtype": given.kv_cache_dtype,
            "quantization": given.quantization or "",
            "page_size": str(given.page_size),
        }
        return ServerInfo(
            given.version,
            models[0].id,
            min(models[0].max_model_len or given.max_total_num_tokens, given.max_total_num_tokens),
            given.max_total_num_tokens * given.ranks,
            given.page_size,
            connector,
            kv,
            self._event_sources(given),
            role="both" if mode == "null" else mode,
            bootstrap_port=given.disaggregation_bootstrap_port,
        )

    async def load(self) -> ServerLoad:
        ranks = (await self._server.call("/v1/loads", _Loads)).loads
        waiting = sum(rank.num_waiting_reqs for rank in ranks)
        loading = sum(rank.disaggregation.decode_transfer_queue_reqs for rank in ranks if rank.disaggregation)
        return ServerLoad(
            sum(rank.num_running_reqs for rank in ranks),
            waiting,
            max(0, waiting - loading),
            sum(rank.token_usage for rank in ranks) / (len(ranks) or 1),
        )

    async def probe(self, seconds: float) -> None:
        await self._server.fetch("/health_generate", timeout=2 * seconds)

    async def names(self) -> dict[str, str]:
        """A request chooses an adapter as `model:adapter`."""
        names = await super().names()
        base = next(iter(names), "")
        return names | {f"{base}:{adapter}": adapter for adapter in names.values() if adapter}

    def can_split(self, info: ServerInfo, body: ClientBody) -> bool:
        return body.path in (COMPLETIONS, CHAT, RESPONSES)

    def can_continue(self, body: ClientBody) -> bool:
        """Unlike vLLM's, its repetition penalty leaves out the prompt."""
        return body.get("repetition_penalty") in (None, 1)

    def plan_leg(self, info: ServerInfo, body: ClientBody, own: Address, borrowed: Json) -> LegPlan:
        beside_us = Address(self._server.host, 0).is_loopback
        room = {
            "bootstrap_host": own.host if beside_us else self._server.host,
            "bootstrap_port": info.bootstrap_port,
            "bootstrap_room": 1 + secrets.randbits(62),  # a list of prompts counts on from it
        }
        leg = {name: value for name, value in body.fields.items() if name != "stream_options"}
        return LegPlan(leg | room | {"stream": False}, body.headers, room)

    def _event_sources(self, given: _ServerArguments) -> list[EventSource]:
        events = parse(given.kv_events_config or "{}", _EventsArguments, "/server_info")

        def of_rank(endpoint: str, rank: int) -> str:
            if endpoint.startswith("ipc://"):
                return f"{endpoint}_dp{rank}" if rank else endpoint
            address, _, port = endpoint.rpartition(":")
            return self._reachable(f"{address}:{int(port) + rank}") if port.isdigit() else endpoint

        replay = events.replay_endpoint
        return [
            EventSource(of_rank(events.endpoint, rank), replay and of_rank(replay, rank))
            for rank in range(given.ranks if events.publisher == "zmq" else 0)
        ]
