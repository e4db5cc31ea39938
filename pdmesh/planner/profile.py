"""The profile file, which `pdmesh bench profile` writes. docs/measure/tools.md describes each field."""

import os
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from pdmesh.config.section import Count
from pdmesh.config.sources import read_text
from pdmesh.errors import ConfigError

VERSION = 1

Milliseconds = Annotated[float, Meta(ge=0, le=3_600_000)]
Tokens = Annotated[int, Meta(ge=1, lt=2**53)]


class Point(Struct, frozen=True, forbid_unknown_fields=True):
    """A step of `tokens`: one prompt's chunk, or a token for each of so many streams."""

    tokens: Count
    context: Annotated[int, Meta(ge=0, lt=2**31)]  # the tokens that each sequence already had KV for
    ms: Annotated[float, Meta(gt=0, le=3_600_000)]


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The measured costs of one model on one device."""

    version: int
    model: str = ""
    device: str = ""
    layers: Count
    kv_bytes_per_token: Tokens
    pool_tokens: Tokens
    max_length: Tokens
    request_ms: Milliseconds
    handoff_ms: Milliseconds
    link_gbit: Annotated[float, Meta(ge=1e-6, le=1e9)]
    prefill: Annotated[list[Point], Meta(min_length=1)]
    decode: Annotated[list[Point], Meta(min_length=1)]

    def to_json(self) -> str:
        """A point to a line, for those who edit it."""
        fields = []
        for name, value in msgspec.structs.asdict(self).items():
            if isinstance(value, list):
                text = "[\n    " + ",\n    ".join(map(_line, value)) + "\n  ]"
            else:
                text = _line(value)
            fields.append(f'  "{name}": {text}')
        return "{\n" + ",\n".join(fields) + "\n}\n"


def read_profile(path: str | os.PathLike[str]) -> Profile:
    try:
        table = msgspec.json.decode(read_text(path, "profile"))
        if not isinstance(table, dict) or "version" not in table:
            raise msgspec.DecodeError("it is not a profile, which `pdmesh bench profile` writes")
        if msgspec.convert(table["version"], int, strict=False) != VERSION:
            raise msgspec.DecodeError(f"it has version {table['version']}, and this pdmesh reads {VERSION}")
        return msgspec.convert(table, Profile, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{os.fspath(path)}: {error}") from None


def _line(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
