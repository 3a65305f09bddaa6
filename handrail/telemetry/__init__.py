"""Traces, metrics and logs. Only `pipelines` imports the OpenTelemetry SDK."""
