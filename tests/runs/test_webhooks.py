import base64
import hashlib
import hmac
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from handrail.evals.scripted_model import call
from handrail.store import notices
from handrail.workers import webhooks
from support.shop import agent, eventually

KEY = b"a webhook key"


@pytest.fixture
def receiver(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(
                (self.headers, self.rfile.read(int(self.headers["content-length"])))
            )
            self.send_response(server.statuses.pop(0) if server.statuses else 204)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.posts, server.statuses = [], []
    server.tenants = {"default": {"webhook": {"url": "env:HOOK_URL", "secret": "env:HOOK_KEY"}}}
    monkeypatch.setenv("HOOK_URL", f"http://127.0.0.1:{server.server_port}/hook")
    monkeypatch.setenv("HOOK_KEY", f"whsec_{base64.b64encode(KEY).decode()}")
    monkeypatch.setattr(webhooks, "RETRY_SECONDS", (0, 0))
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


async def test_each_request_and_each_ending_is_announced_once_and_signed(handrail_stack, receiver):
    receiver.statuses = [500]
    receiver.tenants["default"]["webhook"]["url"] = f"HTTP://127.0.0.1:{receiver.server_port}/hook"
    script = [call("ask_human", question="<!channel> Go?"), "Done."]
    async with handrail_stack(agent(), script, tenants=receiver.tenants) as stack:
        run = await stack.start()
        request = await stack.request(run)
        await eventually(lambda: len(receiver.posts) == 2)
        await stack.client.steer(run.id, "A command that is no news.")
        await stack.finish(run, answers=["yes"])
        await eventually(lambda: len(receiver.posts) >= 3)

    bodies = [json.loads(body) for _, body in receiver.posts]
    assert [body["type"] for body in bodies] == ["request.opened", "request.opened", "run.finished"]
    assert f"handrail answer {run.id} {request.id}" in bodies[0]["text"]
    assert "&lt;!channel&gt;" in bodies[0]["text"]
    assert len({headers["webhook-id"] for headers, _ in receiver.posts}) == 2
    for headers, body in receiver.posts:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        expected = base64.b64encode(hmac.new(KEY, signed, hashlib.sha256).digest()).decode()
        assert headers["webhook-signature"] == f"v1,{expected}"


async def test_a_receiver_that_stays_down_is_given_up_on_and_holds_no_run_up(
    handrail_stack, receiver
):
    receiver.statuses = [503] * 10
    async with handrail_stack(agent(), ["Done."], tenants=receiver.tenants) as stack:
        assert (await stack.finish(await stack.start())).run.status == "succeeded"
        (notice,) = await eventually(lambda: stack.client.store.read(notices.given_up))
        assert (notice.attempts, notice.error, len(receiver.posts)) == (3, "HTTP 503", 3)
