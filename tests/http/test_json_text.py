"""JSON that is counted, decoded and encoded in slices is the same JSON."""

import json
from unittest import mock

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdmesh.errors import InvalidRequest
from pdmesh.http import json_text
from pdmesh.http.json_text import Census, GrowingJson, decode_object, encode_in_pieces

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
texts = st.text('\\"[]{},:né', max_size=6)
numbers = st.recursive(st.sampled_from((0, -17, 2.5, None, True)), st.lists, max_leaves=12)
values = st.recursive(numbers | texts, lambda v: st.lists(v) | st.dictionaries(texts, v), max_leaves=4)
bodies = st.dictionaries(texts, numbers | values, max_size=3)


def commas(value):
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    return max(0, len(items) - 1) + sum(map(commas, items))


@seeded
@given(bodies, st.integers(1, 9), st.sampled_from((None, 1)))
def test_where_the_text_is_cut_changes_nothing(body, size, indent):
    text, census = json.dumps(body, indent=indent).encode(), Census()
    for start in range(0, len(text), size):
        census.add(text[start : start + size])
    assert census.values == commas(body)
    with mock.patch.object(json_text, "SLICE_BYTES", size):
        assert decode_object(text) == body
    assert json.loads(b"".join(encode_in_pieces(body))) == body


def test_token_ids_are_decoded_a_slice_at_a_time(monkeypatch):
    decode, sizes = msgspec.json.decode, []

    def watched(text, **typed):
        if not typed:  # which builds the values
            sizes.append(len(text))
        return decode(text, **typed)

    monkeypatch.setattr(msgspec.json, "decode", watched)
    body = {"prompt": [list(range(50_000)), [], list(range(9))]}
    assert decode_object(json.dumps(body).encode()) == body
    assert max(sizes) < json_text.SLICE_BYTES + 32


@pytest.mark.parametrize("value", [b"[1,,2]", b"[1,2", b'"\\ud800"', b'"\xff"', b"[1e999]", b"[1]]"])
def test_a_long_body_that_is_not_json_is_refused_like_a_short_one(value):
    for padding in (0, json_text.SLICE_BYTES):
        with pytest.raises(InvalidRequest, match="not a JSON object"):
            decode_object(b'{"x":%b%b}' % (value, b" " * padding))


@seeded
@given(st.lists(texts, max_size=4), st.lists(st.lists(texts, max_size=2), max_size=4))
def test_what_grows_is_the_sum_of_its_parts(strings, lists):
    text, items = GrowingJson(""), GrowingJson([])
    grown = sum(map(text.extend, strings)) + sum(map(items.extend, lists))
    expected = {"text": "".join(strings), "items": [item for each in lists for item in each]}
    assert json.loads(b"".join(encode_in_pieces({"text": text, "items": items}))) == expected
    assert grown == len(text.inside) + len(items.inside)
