"""The example's README, followed with the real command."""

import runpy
import shutil
from pathlib import Path

import pytest

from handrail.evals.scripted_model import ScriptedModel
from support.command import handrail, started

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/ticket_desk"


@pytest.mark.slow
def test_a_job_is_settled_a_bad_run_explained_and_a_worse_prompt_caught(tmp_path):
    agent = (EXAMPLE / "ticket_desk.py").read_text()
    assert len(agent.splitlines()) <= 40
    assert "temporal" not in agent.lower()
    leftovers = shutil.ignore_patterns(".handrail", "outbox", "cases")
    folder = shutil.copytree(EXAMPLE, tmp_path / "desk", ignore=leftovers)

    def desk(*arguments, expect=0):
        return handrail(folder, *arguments, expect=expect, env=env)

    def outbox():
        return sorted(file.read_text().split(":")[0] for file in folder.glob("outbox/acme/*"))

    with ScriptedModel(runpy.run_path(folder / "desk_model.py")["script"]) as model:
        env = {"HANDRAIL_MODELS__SMALL__BASE_URL": model.url}
        with started(folder, "dev", env=env) as dev:
            dev.wait_for("ready")
            desk("run", "desk", "Settle tickets 1, 2 and 3", "--tenant", "acme", expect=3)
            [stuck] = desk("stuck", "--json").json
            run, [question] = stuck["run"]["id"], stuck["run"]["requests"]
            desk("answer", run, question["id"], "2026-03-05")
            [approval] = desk("wait", run, "--json", expect=3).json["requests"]
            assert [change["tool"] for change in approval["changes"]] == ["refund", "reply"]
            assert outbox() == []
            desk("approve", run, approval["id"])
            desk("wait", run)
            assert outbox() == ["refund 7", "reply 3"]

            bad = desk("run", "desk", "Settle ticket 9", "--tenant", "acme", expect=1).out
            bad_id = bad.split()[1]
            assert f"handrail why {bad_id}" in bad
            assert f"handrail resume {bad_id} --steps 40" in bad
            assert "repeated read_ticket(ticket=9)" in desk("why", bad_id).out

            desk("export", "--since", "7d", "--status", "succeeded")
        worse = desk("eval", "cases", "--instructions", "hasty.txt", expect=1)

    assert "without first asking" in worse.out
    assert outbox() == ["refund 7", "reply 3"]
