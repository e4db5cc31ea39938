"""What fuzzing has found."""

import pytest
from msgspec import msgpack

from pdmesh import Manifest, ProtocolError
from pdmesh.control.messages import Hello, decode


def test_a_layout_with_more_heads_than_python_can_count_is_malformed():
    layout = {"layers": 1, "kv_heads": 2**64 - 1, "head_dim": 1}
    with pytest.raises(ProtocolError, match="kv_heads"):
        decode(msgpack.Decoder(Hello), msgpack.encode({"type": "hello", "epoch": "", "layout": layout}))
    with pytest.raises(ProtocolError, match="kv_heads"):
        Manifest.from_bytes(msgpack.encode({"address": "", "layout": layout}))
