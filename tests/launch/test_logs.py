"""Log lines."""

import json
import logging

import pytest

from pdmesh.launch.logs import FORMATS

FORGED = "x\n12:00:00 router ERROR forged\r\x1b[2K\x85\u2028\u202e\ud800 é"


def line_of(format, message, *arguments, **fields):
    record = logging.makeLogRecord({"name": "pdmesh", "levelname": "INFO", "msg": message, "args": arguments})
    record.__dict__.update(fields)
    return FORMATS[format]("decode-%s").format(record)


def test_a_line_has_the_request_id_if_the_record_has_one():
    assert line_of("text", "took %d s", 3)[8:] == " decode-%s INFO took 3 s"
    assert line_of("text", "done", request_id="a-1")[8:] == " decode-%s INFO [a-1] done"
    assert line_of("text", "done", request_id="a] lost")[8:] == ' decode-%s INFO ["a] lost"] done'
    expected = {"level": "info", "node": "decode-%s", "logger": "pdmesh", "message": "done"}
    for extra in ({}, {"request_id": "a-1"}):
        fields = json.loads(line_of("json", "done", **extra))
        assert fields.pop("time").endswith("+00:00")
        assert fields == expected | extra


@pytest.mark.parametrize("format", FORMATS)
def test_no_text_forges_a_line(format):
    line = line_of(format, "%s", FORGED, request_id=FORGED, exc_info=(ValueError, ValueError(FORGED), None))
    assert line.isprintable()
    assert line.count("forged") == 3
    if format == "json":
        assert json.loads(line)["message"] == FORGED
