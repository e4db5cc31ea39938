"""The parts of the HTTP API that both its server and the Python client know: frames, statuses and keys."""

import re
import struct
from collections.abc import Mapping

from msgspec import Struct

from pdmesh.control.messages import Failure, encode
from pdmesh.errors import (
    ConfigError,
    Error,
    InvalidRequest,
    NotFound,
    Overloaded,
    Timeout,
    Unauthorized,
    Unavailable,
)
from pdmesh.mesh.protocol.messages import Chunk, Name

GENERATE_PATH = "/pdmesh/v1/generate"
FRAMES_TYPE = "application/vnd.pdmesh.frames"
FRAME_LENGTH = struct.Struct(">I")
PING_SECONDS = 2.0
STATUSES: Mapping[type[Error], int] = {
    InvalidRequest: 400,
    Unauthorized: 401,
    NotFound: 404,
    Overloaded: 429,
    Unavailable: 503,
    Timeout: 504,
}


class Frame(Struct, frozen=True, omit_defaults=True):
    """Part of an answer, as msgpack after its length: JSON has no -inf. An empty one is a ping."""

    chunks: list[Chunk] = []
    failure: Failure | None = None

    def to_bytes(self) -> bytes:
        data = encode(self)
        return FRAME_LENGTH.pack(len(data)) + data


class ModelCard(Struct, frozen=True, kw_only=True):
    """OpenAI's model object, with vLLM's `max_model_len`."""

    id: Name
    object: str
    created: int
    owned_by: str
    max_model_len: int
    has_chat_template: bool


def checked_key(api_key: str) -> str:
    """A valid API key. An empty one is refused, lest a variable that was left unset open the port to all."""
    api_key = api_key.strip()
    if not re.fullmatch(r"[!-~]{1,4096}", api_key):
        raise ConfigError(
            "an API key is 1 to 4,096 printable ASCII characters, with no spaces, and not 'none'"
        )
    return api_key
