from pathlib import Path

from temporalio.client import WorkflowHistory

from handrail import histories
from handrail.workflows.replay import replay

SAVED = {
    f"{path.parent.name}/{path.stem}": histories.from_file(path)
    for path in Path(__file__).with_name("histories").glob("*/*.json")
}


async def test_every_saved_history_replays():
    assert len(SAVED) >= 8
    assert [result for result in await replay(SAVED) if result.error] == []


def test_every_saved_history_still_gives_its_events_and_their_hashes():
    endings = {name: histories.read(history).state.end.status for name, history in SAVED.items()}
    assert endings["format-1/approved-1"] == endings["format-1/unknown-1"] == "succeeded"
    assert endings["format-1/steered-2"] == endings["format-1/terminated-1"] == "failed"
    assert endings["format-1/cancelled-1"] == "cancelled"


async def test_a_history_that_the_workflow_would_not_make_fails_to_replay():
    text = SAVED["format-1/approved-1"].to_json().replace('"name": "write"', '"name": "advance"')
    (result,) = await replay({"changed": WorkflowHistory.from_json("changed", text)})
    assert result.error.startswith("[TMPRL1100] Nondeterminism error")
