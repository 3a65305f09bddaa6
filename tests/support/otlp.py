"""An OTLP/HTTP receiver on loopback, which decodes the protobuf as a collector would."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    attributes: dict
    resource: dict
    failed: bool
    began: float
    ended: float


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []
        self.spans = []
        self._series = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace == trace_id]

    def points(self, metric, labels=None):
        """The latest point of each series that has `labels`."""
        return [
            point
            for (name, *_), (found, point) in list(self._series.items())
            if name == metric and (labels or {}).items() <= found.items()
        ]

    def take_traces(self, body):
        for each in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.spans += [
                Span(
                    span.name,
                    span.trace_id.hex(),
                    span.span_id.hex(),
                    span.parent_span_id.hex(),
                    _plain(span.attributes),
                    _plain(each.resource.attributes),
                    span.status.code == Status.STATUS_CODE_ERROR,
                    span.start_time_unix_nano / 1e9,
                    span.end_time_unix_nano / 1e9,
                )
                for scope in each.scope_spans
                for span in scope.spans
            ]

    def take_metrics(self, body):
        for each in ExportMetricsServiceRequest.FromString(body).resource_metrics:
            resource = _plain(each.resource.attributes)
            for metric in (metric for scope in each.scope_metrics for metric in scope.metrics):
                for point in getattr(metric, metric.WhichOneof("data")).data_points:
                    labels = resource | _plain(point.attributes)
                    self._series[metric.name, str(labels)] = labels, point


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(body)
        getattr(self.server, f"take_{self.path.removeprefix('/v1/')}")(body)
        self.send_response(200)
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def _plain(attributes):
    return {each.key: _value(each.value) for each in attributes}


def _value(value):
    kind = value.WhichOneof("value")
    found = getattr(value, kind)
    return [_value(each) for each in found.values] if kind == "array_value" else found
