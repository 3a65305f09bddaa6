"""What a worker measures as it works. Until a provider is installed, these do nothing."""

from opentelemetry import metrics

from handrail.telemetry import names

_meter = metrics.get_meter(names.SCOPE)

_CALL_SECONDS = [0.01 * 2**n for n in range(17)]
_RUN_SECONDS = [0.1 * 4**n for n in range(13)]  # up to 19 days, as runs wait for people
_TOKENS = [4.0**n for n in range(14)]


def _histogram(name: str, unit: str, description: str, bounds: list[float]) -> metrics.Histogram:
    return _meter.create_histogram(
        name, unit, description, explicit_bucket_boundaries_advisory=bounds
    )


model_duration = _histogram(names.MODEL_DURATION, "s", "Model attempts", _CALL_SECONDS)
tool_duration = _histogram(names.TOOL_DURATION, "s", "Tool calls", _CALL_SECONDS)
agent_duration = _histogram(names.AGENT_DURATION, "s", "Runs, with their waits", _RUN_SECONDS)
token_usage = _histogram(names.TOKEN_USAGE, "{token}", "Tokens that servers reported", _TOKENS)
tokens = _meter.create_counter(names.TOKENS_CHARGED, "{token}", "Tokens charged to budgets")
cost = _meter.create_counter(names.COST_CHARGED, "{currency}", "Cost charged to budgets")
