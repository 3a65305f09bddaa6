"""Where the workflow runs, in a worker and in a replay alike."""

from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.worker import WorkflowInstance, WorkflowInstanceDetails
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from handrail.encryption.keyring import Keyring
from handrail.encryption.payloads import opened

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
