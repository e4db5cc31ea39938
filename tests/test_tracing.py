"""One request's spans and log lines, across nodes: with the real SDK, and a real OTLP receiver."""

import asyncio
import logging
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import pdmesh
from pdmesh import tracing
from tests.mesh.meshes import FOREVER, B, ask, asked, node, pair, prompt_of, shows, warm
from tests.relay import free_port
from tests.waiting import until

PROMPT = prompt_of(4 * B + 1)
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


@pytest.fixture
def spans(monkeypatch):
    """The program's own provider. The API's setter works only once in a process, so it is not used."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter


def tree(spans, parent=int(PARENT, 16)):
    """Each child of `parent`, by its name and in the order of their starts."""
    children = [span for span in spans.get_finished_spans() if span.parent and span.parent.span_id == parent]
    children.sort(key=lambda span: span.start_time)
    return [(span.name.removeprefix("pdmesh."), *tree(spans, span.context.span_id)) for span in children]


def named(spans, name):
    [span] = [span for span in spans.get_finished_spans() if span.name == f"pdmesh.{name}"]
    return span


async def test_spans_follow_a_split_request_through_three_nodes(spans):
    async with pair() as mesh, node("both") as owner:
        await warm(owner, PROMPT[: 2 * B + 1])
        fields = {"prefill": mesh.prefill.address, "peer": owner.address, "traceparent": TRACEPARENT}
        spans.clear()
        await asked(mesh.decode, PROMPT, {"cache_salt": None}, request_id="mine", **fields)
    there = ("remote_prefill", ("queue",), ("fetch",), ("lend",), ("prefill",))
    assert tree(spans) == [("generate", ("queue",), ("handoff",), there, ("transfer",), ("decode",))]
    assert {span.context.trace_id for span in spans.get_finished_spans()} == {int(TRACE, 16)}
    assert {named(spans, name).attributes["pdmesh.request_id"] for name in ("remote_prefill", "lend")} == {
        "mine"
    }
    assert {
        key.removeprefix("pdmesh."): value for key, value in named(spans, "generate").attributes.items()
    } == {
        "request_id": "mine",
        "prompt_tokens": len(PROMPT),
        "completion_tokens": 8,
        "cached_tokens": 2 * B,
        "outcome": "split",
        "transport": "shm",
    }


async def test_the_stages_of_a_local_request_and_of_two_legs(spans):
    async with node("both") as one, node("both") as other:
        await asked(one, PROMPT, traceparent=TRACEPARENT)
        leg = await asked(one, PROMPT, {"cache_salt": None}, remote_decode=True, traceparent=TRACEPARENT)
        await asked(other, PROMPT, {"cache_salt": None}, ticket=leg.ticket, traceparent=TRACEPARENT)
    assert tree(spans) == [
        ("generate", ("queue",), ("prefill",), ("decode",)),
        ("generate", ("queue",), ("prefill",)),
        ("generate", ("queue",), ("transfer",), ("decode",)),
    ]


async def test_a_programs_own_span_is_the_parent_of_a_routed_request(spans):
    async with pair() as mesh:
        with trace.get_tracer_provider().get_tracer("mine").start_as_current_span("mine") as mine:
            await ask(mesh.router, PROMPT)
    [(name, (child, *_))] = tree(spans, mine.context.span_id)
    assert (name, child) == ("route", "generate")


async def test_failures_and_aborts_show_and_a_bad_traceparent_begins_a_trace(spans):
    async with node("both", {"sim.prefill_time_per_token": FOREVER}) as daemon:
        with pytest.raises(pdmesh.InvalidRequest):
            await asked(daemon, [999], traceparent="00-not-a-trace\n")
        refused = named(spans, "generate")
        assert (refused.parent, refused.status.is_ok) == (None, False)
        assert refused.attributes["error.type"] == "InvalidRequest"
        spans.clear()
        request = asyncio.create_task(asked(daemon, PROMPT, traceparent=TRACEPARENT))
        await shows(daemon, "both", lambda status: status["running"])
        request.cancel()
        await until(request.done)
        assert named(spans, "generate").attributes["pdmesh.aborted"]
        assert tree(spans) == [("generate", ("queue",), ("prefill",))]


async def test_each_daemon_logs_one_line_under_one_id_and_no_prompt(caplog):
    async with pair() as mesh:
        with caplog.at_level(logging.DEBUG, "pdmesh"):
            await ask(mesh.router, "something confidential")
    lines = [record for record in caplog.records if record.name == "pdmesh.requests"]
    assert [line.message.split()[0] for line in lines] == ["remote_prefill", "generate", "route"]
    assert all(": done " in line.message for line in lines)
    [request_id] = {line.request_id for line in lines}
    assert request_id
    assert "confidential" not in caplog.text


def test_an_error_that_may_quote_the_prompt_is_only_named(caplog):
    with caplog.at_level(logging.INFO, "pdmesh"):
        for error in (
            pdmesh.InvalidRequest("confidential"),
            KeyError("confidential"),
            pdmesh.Timeout("late"),
        ):
            tracing.Trace("generate").end(error)
    verdicts = [message.split(": ")[1] for message in caplog.messages]
    assert verdicts == ["InvalidRequest", "KeyError", "Timeout 'late'"]


def daemon(before="", **variables):
    """Whether a process that traces one request, as a daemon does, loaded OpenTelemetry; and its log."""
    program = (
        f"import sys\n{before}\n"
        "from pdmesh.tracing import Trace, exporting\n"
        f"with exporting('decode'), Trace('generate', {TRACEPARENT!r}, 'mine') as trace:\n"
        "    trace.stage('queue')\n"
        f"    assert {TRACE!r} in trace.traceparent\n"
        "print('opentelemetry.trace' in sys.modules)"
    )
    env = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
    env |= {f"OTEL_{key}": value for key, value in variables.items()} | {"no_proxy": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True
    )
    return done.stdout.strip() == "True", done.stderr


def test_a_daemon_exports_by_the_standard_variables():
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self.path, self.headers["X-Team"], ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            daemon("", EXPORTER_OTLP_ENDPOINT=url, EXPORTER_OTLP_HEADERS="x-team=a")
            daemon("", EXPORTER_OTLP_TRACES_ENDPOINT=f"{url}/spans", SERVICE_NAME="mine")
        finally:
            server.shutdown()
    assert [each[:2] for each in received] == [("/v1/traces", "a"), ("/spans", None)]
    for (*_, export), service in zip(received, ("pdmesh-decode", "mine"), strict=True):
        [sent] = export.resource_spans
        assert {each.key: each.value.string_value for each in sent.resource.attributes}[
            "service.name"
        ] == service
        spans = {(span.name, span.trace_id.hex()) for span in sent.scope_spans[0].spans}
        assert spans == {("pdmesh.generate", TRACE), ("pdmesh.queue", TRACE)}


def test_a_daemon_that_exports_nothing_does_not_load_opentelemetry():
    endpoint = {"EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    assert daemon() == daemon(SDK_DISABLED="TRUE", **endpoint) == (False, "")
    assert daemon(TRACES_EXPORTER="none", **endpoint) == (False, "")
    assert "must be http/protobuf" in daemon(EXPORTER_OTLP_PROTOCOL="grpc", **endpoint)[1]
    assert "pdmesh[opentelemetry]" in daemon("sys.modules['opentelemetry'] = None", **endpoint)[1]
