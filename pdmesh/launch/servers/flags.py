"""The user's flags for an engine: what `up` reads from them, and which it refuses."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pdmesh.errors import ConfigError

RoleFlags = Mapping[str, Sequence[str]]  # by a node's role

MAX_DATA_PARALLEL = 64  # each rank has a port of its own
KV_TRANSFER = "--kv-transfer-config"
TENSOR = ("--tensor-parallel-size", "--tp-size", "-tp")
PIPELINE = ("--pipeline-parallel-size", "--pp-size", "-pp")
DATA = ("--data-parallel-size", "--dp-size", "-dp")
CONTEXT = ("--prefill-context-parallel-size", "-pcp")
REFUSED = {
    ("--host", "--port", "--uds", "--ssl-certfile", "--ssl-keyfile"): (
        "each server gets a private port; the mesh's own --host and --port go before the --"
    ),
    ("--model", "--model-path"): "give --model before the --",
    ("--api-key",): "set PDMESH_API_KEY for the mesh, and the servers get a key too",
    ("--config",): "`up` must see the sizes and the connector, so give the file's settings as flags",
    ("--kv-events-config",): "each server publishes its events to its own node",
    ("--disaggregation-mode",): "--prefill, --decode and --both set it",
    ("--disaggregation-bootstrap-port", "--nccl-port"): "each server gets ports of its own",
    ("--device-ids", "--base-gpu-id", "--gpu-id-step"): "choose the mesh's GPUs with CUDA_VISIBLE_DEVICES",
    ("--nnodes", "-n", "--headless"): "start a server of several machines yourself, beside `pdmesh serve`",
    ("--disable-log-stats",): "the node reads the server's load from its metrics",
}


def _means(flag: str, names: Sequence[str]) -> bool:
    """A long name may be cut short, as in SGLang's usual `--tp`. Its `--device` is a whole name."""
    may_be_cut = len(flag) > 3 and flag != "--device"
    return any(name == flag or (may_be_cut and name.startswith(flag)) for name in names)


class EngineFlags:
    """The words for one server's command line. Like the engines, it reads `_` as `-`, and the last wins."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = tuple(words)

    def check(self) -> None:
        """Refuse what `up` sets itself, and what it could not read."""
        for name, _ in self._flags():
            for names, reason in REFUSED.items():
                if _means(name.partition(".")[0], names):
                    raise ConfigError(f"`up` cannot pass {name} to the engine: {reason}")
            if "." in name and _means(name.partition(".")[0], [KV_TRANSFER]):
                raise ConfigError(f"`up` adds to {KV_TRANSFER}, so give it as one JSON object, not as {name}")
        if "engine_id" in self.kv_transfer():
            raise ConfigError(f"{KV_TRANSFER} would give every server the same engine_id: leave that out")
        self.gpus()
        if self._size(DATA) > MAX_DATA_PARALLEL:
            raise ConfigError(f"`up` starts servers of at most {MAX_DATA_PARALLEL} data-parallel ranks")

    def value(self, *names: str) -> str | None:
        """The value of the flag that has these names."""
        found = None
        for flag, value in self._flags():
            if _means(flag, names):
                found = value
        return found

    def without(self, name: str) -> list[str]:
        """The words, less a flag and its value."""
        kept, words = [], iter(self.words)
        for word in words:
            flag, equals, _ = word.partition("=")
            if flag.replace("_", "-") != name:
                kept.append(word)
            elif not equals:
                next(words, None)
        return kept

    def gpus(self) -> int:
        """How many GPUs the server takes."""
        return math.prod(map(self._size, (TENSOR, PIPELINE, DATA, CONTEXT)))

    def kv_transfer(self) -> dict[str, Any]:
        """vLLM's connector settings."""
        text = self.value(KV_TRANSFER)
        try:
            given = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{KV_TRANSFER} is not valid JSON: {error}") from None
        if not (isinstance(given, dict) and isinstance(given.get("kv_connector_extra_config", {}), dict)):
            raise ConfigError(f"{KV_TRANSFER} and its kv_connector_extra_config must be JSON objects")
        return given

    def _size(self, names: Sequence[str]) -> int:
        text = self.value(*names)
        if text is None:
            return 1
        if not (text.isdecimal() and len(text) < 6 and int(text)):
            raise ConfigError(f"{names[0]} cannot be {text!r}: give a positive number")
        return int(text)

    def _flags(self) -> Iterator[tuple[str, str]]:
        """Each flag, with what follows its `=`, or else the next word."""
        for word, following in zip(self.words, (*self.words[1:], ""), strict=False):
            if word.startswith("-"):
                name, equals, value = word.partition("=")
                yield name.replace("_", "-"), value if equals else following
