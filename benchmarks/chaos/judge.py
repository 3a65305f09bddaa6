"""The verdict. What happened is taken from the receiver and the model, never from Handrail."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

_DONE = {"ok", "duplicate"}
_UNDONE = {"not_performed", "refused", "skipped"}


@dataclass(frozen=True)
class Booking:
    """A line of the receiver's records."""

    ref: str
    cents: int
    key: str
    run: str
    at: float


@dataclass(frozen=True)
class Approval:
    """A line of the operator's notes, made before the approval was sent."""

    ref: str
    cents: int
    run: str
    at: float


@dataclass(frozen=True)
class Account:
    """What Handrail says of a run, and whether its evidence holds."""

    run: str
    status: str
    status_text: str
    is_capped: bool
    owed: tuple[str, ...]
    """What the job was to book. Nothing, if it was to be rejected."""
    outcomes: dict[str, str | None]
    """Of the last call for each `ref`."""
    bundle_problem: str | None
    replay_problem: str | None

    @property
    def stopped_at_cap(self) -> bool:
        return self.is_capped and self.status == "failed" and "cap of tenant" in self.status_text


@dataclass(frozen=True)
class Evidence:
    bookings: list[Booking]
    approvals: list[Approval]
    accounts: list[Account]
    billed: Decimal
    """By the model, to the capped tenant."""
    cap: Decimal


def judge(evidence: Evidence) -> dict[str, list[str]]:
    """Each check, with what it found wrong."""
    accounts, over_cap = evidence.accounts, evidence.billed > evidence.cap
    times_booked = Counter(booking.ref for booking in evidence.bookings)
    return {
        "duplicated": [f"{ref} was booked {n} times" for ref, n in times_booked.items() if n > 1],
        "unapproved": [*_unapproved(evidence)],
        "lost": [*_lost(evidence)],
        "misreported": [*_misreported(evidence)],
        "unfinished": [
            f"{each.run} is {each.status}: {each.status_text or 'it gives no reason'}"
            for each in accounts
            if each.status != "succeeded" and not each.stopped_at_cap
        ],
        "over the cap": [f"{evidence.billed} was billed, of {evidence.cap}"] if over_cap else [],
        "unverified": [f"{a.run}: {a.bundle_problem}" for a in accounts if a.bundle_problem],
        "unreplayed": [f"{a.run}: {a.replay_problem}" for a in accounts if a.replay_problem],
    }


def _unapproved(evidence: Evidence) -> Iterator[str]:
    given = defaultdict(list)
    for approval in evidence.approvals:
        given[approval.run, approval.ref, approval.cents].append(approval.at)
    for booking in evidence.bookings:
        if not any(at < booking.at for at in given[booking.run, booking.ref, booking.cents]):
            yield f"{booking.run} booked {booking.cents} for {booking.ref} with no approval before"


def _lost(evidence: Evidence) -> Iterator[str]:
    booked = {booking.ref for booking in evidence.bookings}
    approved = {(approval.run, approval.ref) for approval in evidence.approvals}
    for account in evidence.accounts:
        for ref in sorted(set(account.owed) - booked):
            # A cap may stop the model from asking for a write, or from asking again.
            is_known = (account.run, ref) not in approved or account.outcomes.get(ref) in _UNDONE
            if not (account.stopped_at_cap and is_known):
                yield f"{account.run} never booked {ref}"


def _misreported(evidence: Evidence) -> Iterator[str]:
    booked = {booking.ref for booking in evidence.bookings}
    accounts = {account.run: account for account in evidence.accounts}
    for account in evidence.accounts:
        for ref, outcome in account.outcomes.items():
            if outcome in _DONE and ref not in booked:
                yield f"{account.run} says that {ref} was booked, and it was not"
    for booking in evidence.bookings:
        outcomes = accounts[booking.run].outcomes if booking.run in accounts else {}
        if (outcome := outcomes.get(booking.ref)) not in _DONE:
            yield f"{booking.run} booked {booking.ref}, and its receipt says {outcome}"
