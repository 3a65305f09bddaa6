import inspect
from dataclasses import replace

import pytest

from handrail.context import Context
from handrail.errors import ConfigError


class Caller:
    """Calls a tool as the engine does: validated, and with a context."""

    def __init__(self):
        self.secrets = {"api": "s3cret-token"}
        self.progress = []
        self.ctx = Context(
            run_id="run-1",
            tenant="acme",
            idempotency_key="key-1",
            read_secret=self._secret,
            report_progress=self.progress.append,
        )

    def _secret(self, name):
        if name not in self.secrets:
            raise ConfigError(f"the tenant has no secret {name!r}")
        return self.secrets[name]

    def act_as(self, tenant):
        self.ctx = replace(self.ctx, tenant=tenant)

    async def __call__(self, tool, /, **arguments):
        result = tool.handler(self.ctx, tool.validate(arguments))
        return await result if inspect.isawaitable(result) else result

    def preview(self, tool, /, **arguments):
        return str(tool.preview(self.ctx, tool.validate(arguments)))


@pytest.fixture
def call():
    return Caller()
