"""Spans and metrics reach an OpenTelemetry SDK. It can be set up once a process, so in a proc."""

from contract.programs import run_program
from danaus.actor import Actor, endpoint, get_meter, span, this_host, traced


def test_an_sdk_receives_the_spans_and_metrics_of_endpoints(tmp_path):
    def program():
        class Observed(Actor):
            def __init__(self):
                from opentelemetry import metrics, trace
                from opentelemetry.sdk.metrics import MeterProvider
                from opentelemetry.sdk.metrics.export import InMemoryMetricReader
                from opentelemetry.sdk.trace import TracerProvider
                from opentelemetry.sdk.trace.export import SimpleSpanProcessor
                from opentelemetry.sdk.trace.export.in_memory_span_exporter import (
                    InMemorySpanExporter,
                )

                self.steps = get_meter().create_counter("steps")
                self.spans, self.metrics = InMemorySpanExporter(), InMemoryMetricReader()
                trace.set_tracer_provider(TracerProvider())
                trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(self.spans))
                metrics.set_meter_provider(MeterProvider([self.metrics]))

            @traced
            def forward(self):
                with span("matmul"):
                    self.steps.add(3)

            @endpoint
            def step(self):
                self.forward()

            @endpoint(instrument=False)
            def report(self):
                spans = self.spans.get_finished_spans()
                names = {each.context.span_id: each.name for each in spans}
                (scope,) = self.metrics.get_metrics_data().resource_metrics[0].scope_metrics
                parents = {each.name: each.parent and names[each.parent.span_id] for each in spans}
                return parents, scope.metrics[0].data.data_points[0].value

        actor = this_host().spawn_procs().spawn("observed", Observed)
        actor.report.call_one().exception()
        actor.step.call_one().get()
        report = actor.report.call_one().get()
        assert report == ({"matmul": "forward", "forward": "step", "step": None}, 3), report

    run_program(program, tmp_path)
