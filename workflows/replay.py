"""Checks that today's workflow code would have made a recorded history."""

import re
from collections.abc import Mapping

from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.client import WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer, WorkflowInstance, WorkflowInstanceDetails
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from handrail.encryption.keyring import Keyring
from handrail.encryption.payloads import opened
from handrail.results import Replayed
from handrail.text import one_line
from handrail.workflows.run import RunWorkflow

# These load parts of themselves on first use, which may be inside a workflow task.
_LAZY_LIBRARIES = (
    "jsonschema",
    "referencing",
    "pydantic_core",
    "annotated_types",
    "encodings",
    "cryptography",
)


class _Runner(SandboxedWorkflowRunner):
    """Fails the task of a worker that has no keys and gets an encrypted signal.

    The SDK would drop the signal, and the history would then not replay on a worker with keys.
    """

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = super().create_instance(det)
        activate = instance.activate

        def checking_signals(act: WorkflowActivation) -> WorkflowActivationCompletion:
            for job in act.jobs:
                for payload in job.signal_workflow.input:
                    opened(Keyring(), payload)
            return activate(act)

        instance.activate = checking_signals  # type: ignore[method-assign]
        return instance


def sandbox() -> SandboxedWorkflowRunner:
    """The workflow keeps nothing in its module, so that need not be imported anew for each run."""
    shared = ("handrail", *_LAZY_LIBRARIES)
    return _Runner(restrictions=SandboxRestrictions.default.with_passthrough_modules(*shared))


async def replay(histories: Mapping[str, WorkflowHistory]) -> list[Replayed]:
    """Replay each history, named by where it came from. They are already decrypted."""
    replayer = Replayer(
        workflows=[RunWorkflow], data_converter=pydantic_data_converter, workflow_runner=sandbox()
    )
    results = []
    for source, history in histories.items():
        result = await replayer.replay_workflow(history, raise_on_replay_failure=False)
        error = _reason(result.replay_failure) if result.replay_failure else None
        results.append(Replayed(source=source, events=len(history.events), error=error))
    return results


def _reason(failure: Exception) -> str:
    """The SDK wraps its message in the dump of a Rust structure."""
    quoted = re.search(r'message: "((?:[^"\\]|\\.)*)"', str(failure))
    return one_line(quoted[1] if quoted else str(failure), 600)
