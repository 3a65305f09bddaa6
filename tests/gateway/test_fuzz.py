import asyncio
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.fuzz

# Most requests name things that exist, so that they get past the first look-up.
SETTINGS = """\
[dictionaries]
runs.values = ["{ended}", "{waiting}"]
responses.values = ["resp_{ended}_0", "resp_{waiting}_0"]
requests.values = ["{request}"]
agents.values = ["desk"]
tenants.values = ["default", "acme"]

[parameters]
"path.run" = {{ dictionary = "runs", probability = 0.8 }}
"path.response" = {{ dictionary = "responses", probability = 0.8 }}
"body.request" = {{ dictionary = "requests", probability = 0.5 }}
"body.agent" = {{ dictionary = "agents", probability = 0.8 }}
"body.model" = {{ dictionary = "agents", probability = 0.8 }}
"body.tenant" = {{ dictionary = "tenants", probability = 0.8 }}

# The stream of an open run does not end.
[[operations]]
include-operation-id = "watch"
parameters = {{ run = "{ended}" }}
"""


@pytest.mark.timeout(600)
async def test_schemathesis_finds_no_server_error(served, tmp_path):
    stack = served.stack
    ended = (await stack.finish(await stack.start("Look"))).run
    request = await stack.request(waiting := await stack.start("Refund"))
    settings = SETTINGS.format(ended=ended.id, waiting=waiting.id, request=request.id)
    (tmp_path / "schemathesis.toml").write_text(settings)
    fuzzer = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("schemathesis"),
        *("run", f"{served.url}/openapi.json", "--seed=1", "--max-examples=15"),
        "--phases=coverage,fuzzing",
        "--checks=not_a_server_error,content_type_conformance,response_schema_conformance",
        "--request-timeout=90",
        f"--header=Authorization: Bearer {served.token()}",
        cwd=tmp_path,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        report = (await fuzzer.communicate())[0].decode()
    finally:
        if fuzzer.returncode is None:
            fuzzer.kill()
        for schedule in await stack.client.schedules():
            await stack.client.unschedule(schedule.name)
    print(report)
    assert fuzzer.returncode == 0
    assert f"Tested: {sum(map(len, served.app.openapi()['paths'].values()))}" in report
