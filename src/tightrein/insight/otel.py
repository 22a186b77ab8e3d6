"""Hands spans to the OpenTelemetry SDK, which is an extra."""

import copy
import os
from typing import Any

from ..errors import ConfigError, TightreinError
from .spans import Span

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import Tracer, TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExportResult
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from opentelemetry.sdk.trace.id_generator import IdGenerator
    from opentelemetry.sdk.trace.sampling import Decision
except ImportError:
    raise ConfigError('Spans need OpenTelemetry: pip install ".[otel]" in the checkout.') from None

_BATCH = 256


class Sender(IdGenerator):
    """`provider` is the user's. Without one it takes the global one, or else follows the OTEL_ variables."""

    def __init__(self, provider: object, content: bool) -> None:
        self._content, self._own = content, False
        if provider is None and not isinstance(provider := trace.get_tracer_provider(), TracerProvider):
            provider, self._own = TracerProvider(shutdown_on_exit=False), True
            provider.add_span_processor(BatchSpanProcessor(_exporter(), max_queue_size=20_000))
        if not isinstance(provider, TracerProvider):
            raise ConfigError(f"spans={provider!r:.80} must be True or the OpenTelemetry SDK's TracerProvider.")
        # A copy, so that our ids are used for our spans alone.
        self._provider, self._tracer = provider, copy.copy(provider.get_tracer("tightrein"))

    def generate_trace_id(self) -> int:
        return self._span.trace

    def generate_span_id(self) -> int:
        return self._span.id

    def send(self, span: Span) -> None:
        if not isinstance(tracer := self._tracer, Tracer):  # OTEL_SDK_DISABLED
            return
        self._span, tracer.id_generator, context = span, self, Context()
        if span.parent:
            sampled = (
                tracer.sampler.should_sample(context, span.trace, span.name).decision is Decision.RECORD_AND_SAMPLE
            )
            parent = trace.SpanContext(span.trace, span.parent, False, trace.TraceFlags(int(sampled)))
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
        given: dict[str, Any] = span.attributes | (span.content if self._content else {})
        attributes = {name: value for name, value in given.items() if value is not None}
        kind = trace.SpanKind.CLIENT if "gen_ai.request.model" in attributes else trace.SpanKind.INTERNAL
        made = tracer.start_span(span.name, context, kind, attributes, start_time=round(span.start * 1000) * 10**6)
        if span.error:
            made.set_attribute("error.type", span.error)
            made.set_status(trace.StatusCode.ERROR, span.message if self._content else None)
        made.end(round(span.end * 1000) * 10**6)

    def close(self) -> None:
        self._provider.shutdown() if self._own else self._provider.force_flush()


def deliver(spans: list[Span], content: bool) -> int:
    """Sends spans to the OTEL_ variables' address, and raises unless they were taken. Gives how many were sampled."""
    exporter, made, provider = _exporter(), InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(made))
    sender = Sender(provider, content)
    for span in spans:
        sender.send(span)
    ready = made.get_finished_spans()
    try:
        for start in range(0, len(ready), _BATCH):
            if exporter.export(ready[start : start + _BATCH]) is not SpanExportResult.SUCCESS:
                took = f"The receiver took {start} of {len(ready)} spans."
                raise TightreinError(f"{took} Check OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_HEADERS.")
    finally:
        exporter.shutdown()  # type: ignore[no-untyped-call]
    return len(ready)


def _exporter() -> OTLPSpanExporter:
    def setting(name: str) -> str | None:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

    if not setting("ENDPOINT"):
        raise ConfigError("Spans have nowhere to go. Set OTEL_EXPORTER_OTLP_ENDPOINT, such as http://localhost:4318.")
    if (protocol := setting("PROTOCOL")) not in (None, "", "http/protobuf"):
        raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL={protocol} needs your own provider. Or use http/protobuf.")
    return OTLPSpanExporter()
