"""The workers' app: four kinds of write to one receiving service."""

import os

import httpx

from benchmarks.chaos.plan import WRITE_SECONDS
from handrail import Agent, App, Context, NotPerformed, tool

_http = httpx.AsyncClient(base_url=os.environ["RECEIVER_URL"], timeout=None, trust_env=False)
_TIMEOUT = f"{WRITE_SECONDS}s"


async def _book(ctx: Context, ref: str, cents: int, *, honour_key: bool = False) -> str:
    booking = {"ref": ref, "cents": cents, "key": ctx.idempotency_key, "run": ctx.run_id}
    request = {"booking": booking, "pid": os.getpid(), "honour_key": honour_key}
    (await _http.post("/book", json=request)).raise_for_status()
    return f"booked {ref};"


async def _was_it_booked(ctx: Context, ref: str) -> str:
    reply = await _http.post("/find", json={"key": ctx.idempotency_key})
    if not reply.raise_for_status().json():
        raise NotPerformed
    return f"booked {ref};"


@tool(effect="read")
async def look_up(job: str) -> str:
    """Look a job up."""
    return f"{job} is due."


@tool(effect="irreversible", timeout=_TIMEOUT, idempotent=True)
async def idempotent(ctx: Context, ref: str, cents: int) -> str:
    """Book an amount. The receiver acts once for each key."""
    return await _book(ctx, ref, cents, honour_key=True)


@tool(effect="irreversible", timeout=_TIMEOUT, reconcile=_was_it_booked)
async def reconciled(ctx: Context, ref: str, cents: int) -> str:
    """Book an amount. The receiver acts on every request, but can be asked."""
    return await _book(ctx, ref, cents)


@tool(effect="irreversible", timeout=_TIMEOUT)
async def plain(ctx: Context, ref: str, cents: int) -> str:
    """Book an amount. The receiver acts on every request."""
    return await _book(ctx, ref, cents)


@tool(effect="irreversible", timeout=_TIMEOUT, once_per="{ref}")
async def business_key(ctx: Context, ref: str, cents: int) -> str:
    """Pay an invoice, which other runs may want to pay too. The receiver acts on every request."""
    return await _book(ctx, ref, cents)


app = App(
    Agent(
        "clerk",
        model="small",
        instructions="Book what the job says.",
        tools=[look_up, idempotent, reconciled, plain, business_key],
    )
)
