"""Following a request across daemons: one id in the logs, and OpenTelemetry spans where those are wanted.

Only `exporting` makes a process load OpenTelemetry. One that has no tracer provider gets no spans.
"""

import logging
import os
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

from pdmesh.errors import Error, InvalidRequest

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

log = logging.getLogger("pdmesh.requests")

FLUSH_SECONDS = 3.0  # the longest that a collector can delay a daemon's exit


class Trace:
    """One daemon's part in one request. It is a span with a child for each stage, and ends with a log line.

    Leaving the `with` block ends it, unless `end` came first. Give it no text of a prompt or an answer.
    """

    def __init__(self, name: str, traceparent: str | None = None, request_id: str = "") -> None:
        self.request_id = request_id or secrets.token_hex(8)
        self.extra = {"request_id": self.request_id}  # for any log call about the request
        self.traceparent = traceparent  # to pass on to the next daemon
        self._name = name
        self._began = time.perf_counter()
        self._facts: dict[str, str | int] = {}
        self._ended = False
        self._tracer = _tracer()
        self._stage: tuple[str, Span] | None = None
        self._span: Span | None = None
        if self._tracer:
            self._span = _continue(self._tracer, name, traceparent)
            self.traceparent = _traceparent(self._span) or traceparent

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)

    def set(self, **facts: str | int | None) -> None:
        """Add to the span's attributes and to the log line. None is left out."""
        self._facts.update((name, value) for name, value in facts.items() if value is not None)

    def stage(self, name: str | None) -> None:
        """End the present stage and begin this one, unless it is the same."""
        if self._stage and self._stage[0] != name:
            self._stage[1].end()
            self._stage = None
        if name and not self._stage and (span := self._child(name)):
            self._stage = name, span

    @contextmanager
    def beside(self, name: str) -> Iterator[None]:
        """A child that may overlap the stages."""
        span = self._child(name)
        try:
            yield
        except Exception as error:
            _blame(span, error)
            raise
        finally:
            if span:
                span.end()

    def end(self, error: BaseException | None = None) -> None:
        if self._ended:
            return
        self._ended = True
        if log.isEnabledFor(logging.INFO):
            facts = "".join(f" {name}={value}" for name, value in self._facts.items())
            seconds = time.perf_counter() - self._began
            log.info("%s took %.3f s: %s%s", self._name, seconds, _verdict(error), facts, extra=self.extra)
        if self._span:
            self.stage(None)
            self._span.set_attributes({f"pdmesh.{name}": value for name, value in self._facts.items()})
            self._span.set_attribute("pdmesh.request_id", self.request_id)
            if isinstance(error, Exception):
                _blame(self._span, error)
            elif error:
                self._span.set_attribute("pdmesh.aborted", True)
            self._span.end()

    def _child(self, name: str) -> "Span | None":
        if not (self._tracer and self._span) or self._ended:
            return None
        from opentelemetry.trace import set_span_in_context

        return self._tracer.start_span(f"pdmesh.{name}", set_span_in_context(self._span))


def current_traceparent() -> str | None:
    """Of the program's own current span, so that a request made inside it continues its trace."""
    if not _tracer():
        return None
    from opentelemetry.trace import get_current_span

    return _traceparent(get_current_span())


@contextmanager
def exporting(role: str) -> Iterator[None]:
    """For a daemon: send spans as the OTEL_* variables say, if they name an endpoint. Leaving flushes."""
    if not _export_is_wanted():
        yield
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace import set_tracer_provider
    except ImportError:
        installed = False
    else:
        installed = True
    if not installed:
        log.warning("an OTLP endpoint is set, but spans need `pip install 'pdmesh[opentelemetry]'`")
        yield
        return
    ours = Resource.create({"service.name": f"pdmesh-{role}", "process.pid": os.getpid()})
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    set_tracer_provider(provider)
    try:
        yield
    finally:
        flush = threading.Thread(target=provider.shutdown, name="pdmesh-spans", daemon=True)
        flush.start()
        flush.join(FLUSH_SECONDS)


def _export_is_wanted() -> bool:
    def setting(*names: str) -> str:
        return next(filter(None, (os.environ.get(f"OTEL_{name}", "").strip().lower() for name in names)), "")

    if not setting("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT"):
        return False
    if setting("SDK_DISABLED") == "true" or "otlp" not in (setting("TRACES_EXPORTER") or "otlp"):
        return False
    protocol = setting("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        log.warning("no spans are sent: the OTLP protocol must be http/protobuf, not %r", protocol)
        return False
    return True


def _tracer() -> "Tracer | None":
    api = sys.modules.get("opentelemetry.trace")
    if not (
        api and hasattr(api, "get_tracer_provider")
    ):  # another thread may be halfway through importing it
        return None
    provider = api.get_tracer_provider()
    if isinstance(provider, api.ProxyTracerProvider | api.NoOpTracerProvider):
        return None
    tracer: Tracer = provider.get_tracer("pdmesh")
    return tracer


def _continue(tracer: "Tracer", name: str, traceparent: str | None) -> "Span":
    """Without a valid `traceparent` it begins a trace, whichever span was current when the daemon started."""
    from opentelemetry.context import Context
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""}, Context())
    return tracer.start_span(f"pdmesh.{name}", parent, SpanKind.SERVER)


def _traceparent(span: "Span") -> str | None:
    from opentelemetry.trace import set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, set_span_in_context(span))
    return headers.get("traceparent")


def _blame(span: "Span | None", error: Exception) -> None:
    if span:
        from opentelemetry.trace import StatusCode

        span.set_attribute("error.type", type(error).__name__)
        span.set_status(StatusCode.ERROR, _verdict(error))


def _verdict(error: BaseException | None) -> str:
    if not isinstance(error, Exception):
        return "aborted" if error else "done"
    if isinstance(error, InvalidRequest) or not isinstance(error, Error):  # its message may quote the prompt
        return type(error).__name__
    return f"{type(error).__name__} {str(error)!r}"
