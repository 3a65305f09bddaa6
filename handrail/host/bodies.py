"""Reads a response's body as text, within a cap that also holds after decompression."""

import zlib
from typing import Any

import httpx

from handrail.host.guards import without_ragged_end

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


async def read_body(response: httpx.Response, max_bytes: int) -> dict[str, Any]:
    """`body`, and `incomplete` with a reason if that is not all of it.

    It never fails: the status has already said what became of the request.
    """
    # Not httpx's own decoding, which inflates each chunk in full.
    data, problem = await _raw(response, max_bytes)
    encoding = response.headers.get("Content-Encoding", "").strip().lower()
    if data and encoding not in ("", "identity"):
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            data = inflater.decompress(data, max_bytes + 1)
        except zlib.error:
            return {"body": "", "incomplete": f"its encoding ({encoding}) cannot be read"}
        if not inflater.eof or inflater.unused_data:
            problem = problem or "only its start could be decompressed"
    if len(data) > max_bytes:
        problem = _too_large(max_bytes)
    try:
        text = data[:max_bytes].decode(response.charset_encoding or "utf-8", "replace")
    except (LookupError, ValueError):
        text = data[:max_bytes].decode(errors="replace")
    if "\0" in text:
        return {"body": "", "incomplete": "it is not text"}
    return {"body": without_ragged_end(text), "incomplete": problem} if problem else {"body": text}


async def _raw(response: httpx.Response, max_bytes: int) -> tuple[bytes, str | None]:
    assert isinstance(response.stream, httpx.AsyncByteStream)
    data = bytearray()
    try:
        async for chunk in response.stream:
            data += chunk
            if len(data) > max_bytes:
                return bytes(data), _too_large(max_bytes)
    except httpx.TransportError as error:
        return bytes(data), f"the connection broke ({type(error).__name__})"
    return bytes(data), None


def _too_large(max_bytes: int) -> str:
    return f"it is larger than the limit of {max_bytes:,} bytes"
