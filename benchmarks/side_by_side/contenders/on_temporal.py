"""The client and the worker that the peers on Temporal share."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from temporalio.client import Client, Plugin
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from benchmarks.side_by_side.contenders import Runtime
from benchmarks.side_by_side.workload import Script

_QUEUE = "peer"


class OnTemporal(Runtime):
    def __init__(self, client: Client, workflow: type) -> None:
        self._client = client
        self._workflow = workflow.__name__

    async def start(self, script: Script) -> str:
        await self._client.start_workflow(
            self._workflow, script.goal, id=script.job, task_queue=_QUEUE, request_eager_start=True
        )
        return script.job

    async def result(self, handle: str) -> object:
        return await self._client.get_workflow_handle(handle).result()


@asynccontextmanager
async def serving(
    address: str,
    workflow: type,
    *,
    activities: Sequence[Callable[..., Any]] = (),
    plugins: Sequence[Plugin] = (),
) -> AsyncIterator[Runtime]:
    client = await Client.connect(address, plugins=plugins)
    # The sandbox stays on, but does not import the agent anew for each run.
    restrictions = SandboxRestrictions.default.with_passthrough_modules("benchmarks")
    async with Worker(
        client,
        task_queue=_QUEUE,
        workflows=[workflow],
        activities=activities,
        workflow_runner=SandboxedWorkflowRunner(restrictions=restrictions),
    ):
        yield OnTemporal(client, workflow)
