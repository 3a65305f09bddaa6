"""A write counts as not performed only if the server turned down that very request."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from connectors.desk_server import Desk
from connectors.kit import Project

from handrail import NotPerformed
from handrail.connectors.servers import ConnectorError

PING = b'data: {"jsonrpc": "2.0", "id": "p", "method": "ping"}\n\n'


@contextmanager
def older_server(folder):
    """It takes a call and never answers it. `status` is for the client's reply to a ping."""
    calling, replied = threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "method" not in message:
                self.begin(server.status)
                replied.set()
            elif message["method"] == "tools/call":
                self.call = message["id"]
                getattr(self, message["params"]["arguments"]["do"])()
            else:
                self.begin(200 if "id" in message else 202)
                Desk(folder, self.event, token=None, legacy=True).serve(message)

        def do_GET(self):
            self.begin(200 if server.listens else 405)
            if server.listens and calling.wait(30):
                self.wfile.write(PING)

        def crash(self):
            server.shutdown(), server.socket.close()
            self.begin(200)
            self.wfile.write(b"id: 1\nretry: 1\ndata:\n\n")

        def ping(self):
            self.begin(200)
            self.wfile.write(PING)
            replied.wait(30)

        def refuse_after_asking(self):
            self.begin(200)
            self.event({"jsonrpc": "2.0", "id": "r", "method": "roots/list"})
            replied.wait(30)
            error = {"code": -32601, "message": "Method not found"}
            self.event({"jsonrpc": "2.0", "id": self.call, "error": error})

        def ping_aside(self):
            """On the stream for news, while the call has not even a status."""
            calling.set()
            replied.wait(30)

        def begin(self, status):
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Mcp-Session-Id", "one")
            self.end_headers()

        def event(self, message):
            self.wfile.write(f"data: {json.dumps(message)}\n\n".encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.listens = False
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            calling.set(), server.shutdown()


@pytest.mark.parametrize(
    ("do", "status", "reason"),
    [
        ("crash", 202, "cannot be reached"),
        ("ping", 429, "HTTP 429|failed at"),
        ("ping", 401, "HTTP 401|failed at"),
        ("ping_aside", 429, "HTTP 429|failed at"),
        ("refuse_after_asking", 202, "Method not found"),
    ],
)
async def test_what_follows_a_call_over_http_is_no_refusal_of_it(tmp_path, do, status, reason):
    with older_server(tmp_path) as server:
        project = Project(tmp_path, url=f"http://127.0.0.1:{server.server_port}/mcp")
        await project.grant(store="write; errors not-performed")
        server.status, server.listens = status, do == "ping_aside"
        async with project.tools() as call:
            with pytest.raises(ConnectorError, match=reason):
                await call("store", do=do)


async def test_the_protocols_refusal_counts_only_from_a_tool_that_has_not_begun(tmp_path):
    project = Project(tmp_path, "--legacy")
    await project.grant(store="write")
    async with project.tools() as call:
        for when in ("after progress", "after asking"):
            with pytest.raises(ConnectorError, match="Method not found"):
                await call("store", do="refuse", text=when)
        with pytest.raises(NotPerformed, match="Method not found"):
            await call("store", do="refuse")
