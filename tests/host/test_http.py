import gzip
import socket
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from handrail.errors import ConfigError, InvalidArguments, NotPerformed
from handrail.host import Credential, RequestFailed, http_tool

API = "https://api.example.com"
CDN = "https://cdn.example.com"


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.headers, body))
        if self.server.reply:
            status, headers, content = self.server.reply
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.seen, server.reply = [], (200, {}, b"ok")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def web(*hosts, **options):
    return http_tool("web", "Call it.", hosts=hosts, **options)


def mocked(redirects=None, *, hosts=(API,), status=302, **options):
    """A tool that reaches no network, and the requests that it made."""
    seen = []

    def answer(request):
        seen.append(request)
        if target := (redirects or {}).get(str(request.url)):
            return httpx.Response(status, headers={"Location": target, "Set-Cookie": "a=b"})
        return httpx.Response(200, text="ok")

    return web(*hosts, transport=httpx.MockTransport(answer), **options), seen


async def test_a_write_carries_the_credential_and_the_key(call, server):
    tool = web(server.url, methods=["post"], credential="api")
    arguments = {"url": f"{server.url}/refunds", "body": {"cents": 5}}
    assert call.preview(tool, **arguments) == (
        f"POST {server.url}/refunds\nAuthorization: from the secret 'api'\n\n" + '{"cents":5}'
    )
    result = await call(tool, **arguments)
    [(method, headers, body)] = server.seen
    assert (result["status"], result["body"], method, body) == (200, "ok", "POST", b'{"cents":5}')
    assert headers["Authorization"] == "Bearer s3cret-token"
    assert headers["Idempotency-Key"] == "key-1"
    assert headers["Content-Type"] == "application/json"


def test_the_effect_follows_the_methods():
    assert web(API, methods=["GET", "HEAD"]).effect == "read"
    assert web(API, methods=["GET", "PUT"]).effect == "irreversible"
    assert web(API, methods=["PUT"], effect="write").effect == "write"
    with pytest.raises(InvalidArguments):
        web(API, methods=["GET", "PUT"]).validate({"url": API, "method": "DELETE"})


@pytest.mark.parametrize(
    ("hosts", "options", "message"),
    [
        ([API], {"methods": ["POST"], "effect": "read"}, "only GET and HEAD"),
        ([API], {"methods": ["TRACE"]}, "no method"),
        ([API], {"headers": {"X": "a\r\nb"}}, "one line"),
        ([API, CDN], {"credential": "api"}, "which of the hosts"),
        (["*.example.com"], {}, "not a host"),
        (["example.com/v1"], {}, "not a host"),
        (["ftp://example.com"], {}, "not a host"),
        ([], {}, "at least one"),
    ],
)
def test_an_unsafe_definition_is_refused(hosts, options, message):
    with pytest.raises(ConfigError, match=message):
        web(*hosts, **options)


@pytest.mark.parametrize(
    "url",
    [
        "https://other.example.com/",
        "http://api.example.com/",
        "https://api.example.com:8443/",
        "https://api.example.com:0/",
        "https://api.example.com.other.example/",
        "https://api.example.com@other.example/",
        "https://api.example.com\\@other.example/",
        "https://user:word@api.example.com/",
        "https://api.example.com/\r\nX: y",
        "https://api.example.com:port/",
        "https://xn--.example/",
        "ftp://api.example.com/",
    ],
)
async def test_other_origins_are_refused_directly_and_by_redirect(call, url):
    tool, seen = mocked({f"{API}/": url})
    for start in (url, f"{API}/"):
        with pytest.raises(NotPerformed):
            await call(tool, url=start)
    assert [str(request.url) for request in seen] == [f"{API}/"]


async def test_a_host_may_be_spelt_in_any_equivalent_way(call):
    tool, _ = mocked(hosts=["API.example.com"])
    assert (await call(tool, url="HTTPS://api.EXAMPLE.com:443/a#b"))["body"] == "ok"
    with pytest.raises(NotPerformed, match=f"Start it with: {API}"):
        await call(tool, url="api.example.com/a")


async def test_the_credential_stays_behind_once_a_redirect_leaves_its_origin(call):
    redirects = {f"{API}/1": "/2", f"{API}/2": f"{CDN}/3", f"{CDN}/3": f"{API}/4"}
    credential = Credential("api", header="X-Key", host="api.example.com")
    tool, seen = mocked(redirects, hosts=[API, CDN], credential=credential)
    assert (await call(tool, url=f"{API}/1"))["url"] == f"{API}/4"
    await call(tool, url=f"{CDN}/3")
    assert [request.headers.get("X-Key") for request in seen] == ["s3cret-token"] * 2 + [None] * 4
    assert not any("Cookie" in request.headers for request in seen)


async def test_a_missing_or_malformed_credential_stops_the_request(call):
    call.secrets["pem"] = "two\nlines"
    for name, message in [("other", "no secret"), ("pem", "cannot be a header")]:
        tool, seen = mocked(credential=name)
        with pytest.raises(NotPerformed, match=message):
            await call(tool, url=API)
        assert not seen


async def test_a_loop_of_redirects_ends(call):
    with pytest.raises(NotPerformed, match="more than 5 times"):
        await call(mocked({f"{API}/": "/"})[0], url=f"{API}/")


async def test_a_redirected_write_keeps_its_method_or_is_not_followed(call):
    async def post(status, target):
        tool, seen = mocked({f"{API}/1": target}, status=status, methods=["POST"])
        result = await call(tool, url=f"{API}/1", body="x")
        return result["status"], [(request.method, request.content) for request in seen]

    assert await post(307, "/2") == (200, [("POST", b"x")] * 2)
    assert await post(303, "/2") == (303, [("POST", b"x")])
    with pytest.raises(RequestFailed, match="302"):
        await post(302, "/2")
    with pytest.raises(RequestFailed, match="not allowed"):
        await post(307, CDN)


@pytest.mark.parametrize(
    ("status", "failure"),
    [(400, NotPerformed), (429, NotPerformed), (409, RequestFailed), (503, RequestFailed)],
)
async def test_only_a_rejection_means_not_performed(call, server, status, failure):
    server.reply = (status, {}, b"the reason")
    tool = web(server.url, methods=["GET", "POST"])
    with pytest.raises(failure, match=f"{status}\nthe reason"):
        await call(tool, url=server.url, method="POST")
    assert (await call(tool, url=server.url, method="GET"))["status"] == status


async def test_a_connection_never_made_was_not_performed(call):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(NotPerformed, match="no answer"):
            await call(web(url, methods=["POST"]), url=url)


@pytest.mark.parametrize("options", [{"methods": ["POST"]}, {"effect": "write"}])
async def test_a_write_that_gets_no_answer_is_unknown(call, server, options):
    server.reply = None
    with pytest.raises(RequestFailed, match="no answer"):
        await call(web(server.url, **options), url=server.url)
    assert len(server.seen) == 1


async def test_a_confirmed_write_has_happened_even_if_its_body_breaks_off(call, server):
    server.reply = (201, {"Content-Length": 99}, b"made\nhal")
    result = await call(web(server.url, methods=["POST"]), url=server.url)
    assert (result["status"], result["body"]) == (201, "made\n")
    assert "broke" in result["incomplete"]


async def test_the_cap_holds_both_ways_and_cuts_between_lines(call, server):
    server.reply = (200, {}, b"line\n" * 100)
    tool = web(server.url, methods=["POST"], max_bytes=12)
    result = await call(tool, url=server.url)
    assert result["body"] == "line\nline\n"
    assert "limit of 12" in result["incomplete"]
    with pytest.raises(NotPerformed, match="limit of 12"):
        await call(tool, url=server.url, body="x" * 13)


async def test_the_cap_holds_for_a_compressed_body(call, server):
    server.reply = (200, {"Content-Encoding": "gzip"}, gzip.compress(b"a\n" * 20_000_000))
    tool = web(server.url, max_bytes=100_000)
    await call(tool, url=server.url)  # so that imports are not counted
    tracemalloc.start()
    try:
        result = await call(tool, url=server.url)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result["body"] == "a\n" * 50_000
    assert peak < 5_000_000


@pytest.mark.parametrize(
    ("headers", "content", "body"),
    [
        ({"Content-Encoding": "gzip"}, gzip.compress("é".encode(), mtime=0), "é"),
        ({"Content-Type": "text/plain; charset=latin-1"}, b"\xe9", "é"),
        ({"Content-Type": "text/plain; charset=nonsense"}, "é".encode(), "é"),
        ({"Content-Encoding": "br"}, b"????", ""),
        ({}, b"\x89PNG\0", ""),
    ],
)
async def test_a_body_becomes_text_or_says_why_not(call, server, headers, content, body):
    server.reply = (200, headers, content)
    result = await call(web(server.url), url=server.url)
    assert (result["body"], "incomplete" in result) == (body, not body)


async def test_the_environment_adds_no_proxy_or_password(call, server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login a password b")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert (await call(web(server.url), url=server.url))["body"] == "ok"
    assert "Authorization" not in server.seen[0][1]
