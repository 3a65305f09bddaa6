import json
import sys
from dataclasses import replace
from decimal import Decimal
from importlib import import_module
from pathlib import Path

import pytest

from support.command import started

ROOT = Path(__file__).parents[2]


@pytest.mark.postgres
@pytest.mark.timeout(400)
def test_a_short_chaos_run_finds_nothing():
    words = ["-m", "benchmarks.chaos", "--runs", 24, "--faults", 6, "--json"]
    with started(ROOT, *words, executable=sys.executable) as chaos:
        code = chaos.process.wait()
        assert code == 0, chaos.out + chaos.err
        report = json.loads(chaos.out)

    assert not any(report["findings"].values())
    assert [counts["with runs open"] for counts in report["faults"].values()] == [1] * 6
    assert any(counts["during a write"] for counts in report["faults"].values())
    assert set(report["runs"]) == {"succeeded", "stopped at the cap"}
    assert sum(report["runs"].values()) == 24
    assert set(report["bookings"]) == {"idempotent", "reconciled", "plain", "business_key"}
    assert report["decisions"]["rejected"]
    assert report["model"]["errors"]


def test_the_judge_finds_each_fault_in_doctored_records(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    court = import_module("benchmarks.chaos.judge")
    booking = court.Booking(ref="a", cents=5, key="k", run="r", at=2)
    approval = court.Approval(ref="a", cents=5, run="r", at=1)
    account = court.Account("r", "succeeded", "done", False, ("a",), {"a": "ok"}, None, None)
    sound = court.Evidence([booking], [approval], [account], billed=Decimal(3), cap=Decimal(3))

    def failed(**changes):
        return {check for check, found in court.judge(replace(sound, **changes)).items() if found}

    def saying(**changes):
        return [replace(account, **changes)]

    assert failed() == set()
    assert failed(bookings=[booking, replace(booking, key="other")]) == {"duplicated"}
    for wrong in ({"at": 3}, {"cents": 6}, {"run": "other"}, {"ref": "other"}):
        assert failed(approvals=[replace(approval, **wrong)]) == {"unapproved"}
    assert failed(bookings=[]) == {"lost", "misreported"}
    assert failed(bookings=[], accounts=saying(outcomes={"a": "not_performed"})) == {"lost"}
    assert failed(accounts=saying(outcomes={"a": "not_performed"})) == {"misreported"}
    assert failed(accounts=[]) == {"misreported"}
    assert failed(accounts=saying(status="running", status_text="working")) == {"unfinished"}
    assert failed(billed=Decimal("3.01")) == {"over the cap"}
    assert failed(accounts=saying(bundle_problem="broken")) == {"unverified"}
    assert failed(accounts=saying(replay_problem="diverged")) == {"unreplayed"}

    # A cap excuses a write that was never asked for, but not one that was approved and vanished.
    stopped = {"status": "failed", "status_text": "the monthly cap of tenant x", "outcomes": {}}
    capped = saying(is_capped=True, **stopped)
    assert failed(bookings=[], approvals=[], accounts=capped) == set()
    assert failed(bookings=[], accounts=capped) == {"lost"}
    assert failed(bookings=[], approvals=[], accounts=saying(**stopped)) == {"lost", "unfinished"}
