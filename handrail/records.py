"""Gathers all that is on record of a run, from its histories first and the store second."""

from dataclasses import dataclass

from temporalio.client import Client, WorkflowHistory

from handrail import histories
from handrail.engine.chain import Link, ancestry, extend
from handrail.store import Store, archive, blobs, journal, ledger, runs


@dataclass(frozen=True)
class Record:
    run_id: str
    links: list[Link]
    """The run's events, oldest first."""
    abandoned: list[Link]
    """Events on branches that a reset left behind."""
    histories: dict[str, WorkflowHistory]
    """By Temporal's id for each execution, oldest first."""
    blobs: dict[str, str]
    effects: list[ledger.Effect]
    gaps: list[str]


async def gather(temporal: Client | None, store: Store, run_id: str) -> Record:
    """With no `temporal`, only archived histories are used."""
    stored_head = await store.read(journal.head_of, run_id)
    kept = await store.read(archive.histories, run_id)
    if temporal and (latest := await histories.latest_execution(temporal, run_id)):
        kept[latest] = kept.pop(latest, None)

    found: dict[str, WorkflowHistory] = {}
    links: dict[str, Link] = {}
    gaps, head = [], stored_head
    for execution, data in kept.items():
        history = histories.from_bytes(run_id, data) if data else None
        history = history or (
            await histories.fetch(temporal, run_id, execution) if temporal else None
        )
        if history is None:
            why = "is no longer in Temporal" if temporal else "needs Temporal, which is not up"
            gaps.append(f"The history of execution {execution} {why}.")
            head = stored_head
            continue
        found[execution], recording = history, histories.read(history)
        links |= recording.links
        head = recording.head
        if recording.unfinished:
            gaps.append(
                f"Execution {execution} was cut off during `{recording.unfinished}`, whose events "
                "never reached its history. The ledger still shows any write that it entered."
            )

    copies = await store.read(journal.every_link, run_id)
    if not links and not copies and (launch := await store.read(runs.launch_of, run_id)):
        copies = {link.hash: link for link in extend(launch.head, launch.entries)}
        head = next(iter(copies.values())).head
    chain = ancestry(copies | links, head.hash)
    if copied := sum(link.hash not in links for link in chain):
        gaps.append(
            f"{copied} of {len(chain)} events come from the store's copy, not from history."
        )
    on_chain = {link.hash for link in chain}
    return Record(
        run_id=run_id,
        links=chain,
        abandoned=[link for link in links.values() if link.hash not in on_chain],
        histories=found,
        blobs=await store.read(blobs.of_run, run_id),
        effects=await store.read(ledger.of_run, run_id),
        gaps=gaps,
    )
