"""Announces each new request and each finished run, signed as Standard Webhooks describes."""

import asyncio
import base64
import binascii
import hmac
import html
import time
from typing import Any

import httpx

from handrail.activities.services import Services, log
from handrail.engine.views import Run
from handrail.errors import ConfigError, NotFound
from handrail.settings import is_reference
from handrail.store import notices
from handrail.stuck import next_command
from handrail.text import one_line, to_json

RETRY_SECONDS = (1, 5, 30, 120, 600, 3600)
_TIMEOUT_SECONDS = 10
_AT_ONCE = 20


def signature(secret: str, id: str, timestamp: str, body: bytes) -> str:
    key = secret.encode()
    if secret.startswith("whsec_"):
        try:
            key = base64.b64decode(secret.removeprefix("whsec_") + "==")
        except binascii.Error:
            raise ConfigError("a webhook secret that begins whsec_ must go on in base64") from None
    mac = hmac.digest(key, f"{id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(mac).decode()}"


def message(run: Run) -> dict[str, Any]:
    """Slack shows `text`. It is escaped, so a model cannot mention a channel or hide a link."""
    lines = [f"{run.agent} run {run.id} is {run.status.replace('_', ' ')}", run.status_text]
    if run.requests:
        lines.append(next_command(run))
    return {
        "type": "run.finished" if run.ended else "request.opened",
        "text": html.escape("\n".join(lines), quote=False),
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
        "run": run.model_dump(mode="json"),
    }


async def deliver_due(services: Services) -> None:
    store, now = services.store, time.time()
    if not await store.read(notices.any_due, now):
        return
    due = await store.write(notices.claim, now, lease=3 * _TIMEOUT_SECONDS, most=_AT_ONCE)
    async with httpx.AsyncClient() as http:
        await asyncio.gather(*(_deliver(services, http, notice) for notice in due))


async def _deliver(services: Services, http: httpx.AsyncClient, notice: notices.Notice) -> None:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            error = await _post(services, http, notice)
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ConfigError, NotFound) as failure:
        error = one_line(services.vault.scrub(f"{type(failure).__name__}: {failure}"))
    retry_at = None
    if error and notice.attempts <= len(RETRY_SECONDS):
        retry_at = time.time() + RETRY_SECONDS[notice.attempts - 1]
    elif error:
        log.error(
            "The webhook for run %s failed %d times: %s", notice.run.id, notice.attempts, error
        )
    await services.store.write(notices.conclude, notice.id, error=error, retry_at=retry_at)


async def _post(services: Services, http: httpx.AsyncClient, notice: notices.Notice) -> str | None:
    webhook = services.config.tenant(notice.run.tenant).webhook
    if webhook is None:
        return None
    url = services.vault.read(webhook.url) if is_reference(webhook.url) else webhook.url
    body, timestamp = to_json(message(notice.run)).encode(), str(int(time.time()))
    secret = services.vault.read(webhook.secret)
    headers = {
        "content-type": "application/json",
        "webhook-id": notice.id,
        "webhook-timestamp": timestamp,
        "webhook-signature": signature(secret, notice.id, timestamp, body),
    }
    async with http.stream("POST", url, content=body, headers=headers) as response:
        return None if response.is_success else f"HTTP {response.status_code}"
