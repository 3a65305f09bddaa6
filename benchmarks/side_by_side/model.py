"""A Chat Completions server that follows each run's script, plain or streamed. Prints its port.

It shares the cores with the contenders, so it speaks just enough HTTP, on bare asyncio.
"""

import asyncio
import json
import re
import secrets
import time
from contextlib import closing, suppress
from typing import Any

from benchmarks.side_by_side.workload import MODEL, Script, result_of

Json = dict[str, Any]

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def reply_to(script: Script, results: list[str]) -> Json:
    """The right answer comes only if the prompt holds every result, whole and in order."""
    step = len(results) + 1
    if script.asks and step == 1:
        return _call("ask_human", question="Shall I go on?")
    if step > script.steps:
        lost = [n for n, text in enumerate(results, 1) if text != result_of(script.job, n)]
        answer = f"wrong results at steps {lost}" if lost else script.answer
        return {"role": "assistant", "content": answer}
    if script.write_every and step % script.write_every == 0:
        return _call("write", job=script.job, step=step)
    return _call("read", job=script.job, step=step, hang=step == script.hang_at)


def _call(tool: str, **arguments: object) -> Json:
    function = {"name": tool, "arguments": json.dumps(arguments)}
    call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _deltas(message: Json) -> list[Json]:
    if not (calls := message.get("tool_calls")):
        return [{"role": "assistant", "content": ""}, {"content": message["content"]}]
    function = calls[0]["function"]
    opening = calls[0] | {"index": 0, "function": function | {"arguments": ""}}
    rest = {"index": 0, "function": {"arguments": function["arguments"]}}
    return [message | {"tool_calls": [opening]}, {"tool_calls": [rest]}]


def _text(message: Json) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


async def _complete(body: bytes) -> bytes:
    request = json.loads(body)
    messages = request["messages"]
    script = Script.of(_text(next(each for each in messages if each["role"] == "user")))
    message = reply_to(script, [_text(each) for each in messages if each["role"] == "tool"])
    if script.model_seconds:
        await asyncio.sleep(script.model_seconds)

    ending = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    tokens = len(body) // 3
    usage = {"prompt_tokens": tokens, "completion_tokens": 20, "total_tokens": tokens + 20}
    common = {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "created": int(time.time()),
        "model": MODEL,
    }
    if not request.get("stream"):
        whole = {"object": "chat.completion", "choices": [ending | {"message": message}]}
        return _response(
            "200 OK", "application/json", json.dumps(common | whole | {"usage": usage})
        )
    common["object"] = "chat.completion.chunk"
    chunks: list[Json] = [
        *({"choices": [{"index": 0, "delta": delta}]} for delta in _deltas(message)),
        {"choices": [ending | {"delta": {}}]},
        {"choices": [], "usage": usage},
    ]
    events = [*(json.dumps(common | chunk) for chunk in chunks), "[DONE]"]
    return _response("200 OK", "text/event-stream", "".join(f"data: {e}\n\n" for e in events))


def _response(status: str, kind: str, text: str) -> bytes:
    head = f"HTTP/1.1 {status}\r\ncontent-type: {kind}\r\ncontent-length: {len(text)}"
    return f"{head}\r\n\r\n{text}".encode("ascii")


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            length = _LENGTH.search(head)
            body = await reader.readexactly(int(length[1]) if length else 0)
            if head.startswith(b"POST /v1/chat/completions "):
                writer.write(await _complete(body))
            else:
                writer.write(_response("404 Not Found", "application/json", "{}"))


async def main() -> None:
    server = await asyncio.start_server(_serve, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
