import json
import os
import pty
import subprocess

import pytest
from connectors.kit import TEXT, Project, definition

from handrail.connectors.lock import Lock
from support.command import EXECUTABLE, PATIENCE_SECONDS, environment, handrail

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    command = json.dumps(project.config.connectors["desk"].command)
    (tmp_path / "handrail.toml").write_text(f"[connectors.desk]\ncommand = {command}\n")
    project.lock = tmp_path / "connectors" / "desk.lock.json"
    return project


def test_flags_grant_and_the_check_fails_on_drift_until_it_is_accepted(project):
    def run(words, **options):
        return handrail(project.folder, "connectors", *words.split(), **options)

    granted = run("review desk --allow look,store --within path=docs --deny-rest --json").json
    assert [tool["status"] for tool in granted["tools"]] == ["granted", "denied", "granted"]
    assert "irreversible  path within docs" in run("ls").out

    project.offer(definition("look"), definition("store", "\x1b[2Jstore it.", cc=TEXT))
    drift = run("check", expect=1).out
    assert "+description: \\u001b[2Jstore it." in drift
    assert "+inputSchema.properties.cc.type" in drift
    seen = next(word for word in drift.split() if word.startswith("store@"))
    run(f"review desk --accept {seen}")
    assert run("check --json").json["ok"]
    assert "--allow" in run("review desk --pin copies=1", expect=2).err


def test_a_terminal_is_asked_about_each_tool(project):
    # For look, send and store. Enter alone decides nothing, and a wrong term is asked again.
    typed = ["", "read", "within pth=docs", "within path=docs", "", "deny", "skip"]
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, "".join(f"{line}\n" for line in typed).encode())
        subprocess.run(
            [EXECUTABLE, "connectors", "review", "desk"],
            **dict.fromkeys(("stdin", "stderr"), terminal),
            stdout=subprocess.DEVNULL,
            cwd=project.folder,
            env=environment(),
            timeout=PATIENCE_SECONDS,
            check=True,
        )
    finally:
        os.close(keyboard), os.close(terminal)
    lock = Lock.read(project.lock)
    grants = {tool: e.grant.model_dump(exclude_defaults=True) for tool, e in lock.granted.items()}
    assert grants == {"look": {"effect": "read", "limit": {"path": {"within": "docs"}}}}
    assert lock.denied == ["send"]
