"""Answers a client: reads its request, has an engine serve it, and streams the reply back."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp
import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from ucmd.ipc.text import format_size
from ucmd.proxy.handoff import PARAMS, HandOff
from ucmd.proxy.metrics import Metrics
from ucmd.proxy.pool import Pool
from ucmd.proxy.prompt import Fields, is_set, read_fields, read_prompt
from ucmd.proxy.upstream import Call, Headers, Reply, UpstreamError, as_text

_STALL_SECONDS = 60
# These describe one connection, or are set anew for the next.
_NOT_PASSED_ON = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"te"),
    *(b"trailer", b"transfer-encoding", b"upgrade", b"host", b"content-length", b"expect"),
}
_TOKENIZER_PATHS = ("/tokenize", "/detokenize")
# An engine keeps nothing of a POST to these, so another may be given it too.
_STATELESS_PATHS = {
    *("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/embeddings"),
    *("/v1/score", "/v1/rerank", "/v1/audio/transcriptions", "/v1/audio/translations"),
    *_TOKENIZER_PATHS,
}


class Relay:
    def __init__(
        self, pool: Pool, handoff: HandOff | None, max_body_bytes: int, tokenize: bool
    ) -> None:
        self._other_paths = _TOKENIZER_PATHS if tokenize else ()
        self._pool = pool
        self._handoff = handoff
        self._max_body_bytes = max_body_bytes
        pools = {"decode": pool} | ({"prefill": handoff.pool} if handoff else {})
        self._metrics = Metrics(pools, handoff.outcomes if handoff else {})

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """It is cancelled when the client hangs up, and that hangs up on the engine."""
        if request.path == "/health":
            return self._health()
        if request.path == "/metrics":
            return web.Response(
                body=self._metrics.text(), headers={"Content-Type": CONTENT_TYPE_LATEST}
            )
        response = await self._relay(request)
        self._metrics.replies.labels(response.status).inc()
        return response

    async def _relay(self, request: web.BaseRequest) -> web.StreamResponse:
        path, arrived = request.path, time.monotonic()
        # An engine's other paths administer it, and its API key does not guard them.
        if not (path.startswith("/v1/") or path in self._other_paths) or "/.." in path:
            return _error(
                404, "the proxy serves only /v1/, /health, /metrics and with --tokenize, /tokenize"
            )
        try:
            body = await self._read_body(request)
        except (TimeoutError, web.RequestPayloadError):
            return _error(400, f"the body is malformed, or stalled for {_STALL_SECONDS} s")
        if body is None:
            limit = format_size(self._max_body_bytes)
            return _error(413, f"the request is over the limit of {limit}; see --max-body")
        fields = read_fields(body)
        # These speak for one engine to another, and name holds in its daemon.
        if fields.pop(PARAMS, None) is not None:
            body = msgspec.json.encode(fields)
        call = Call(
            request.method,
            request.rel_url.raw_path_qs,
            _passed_on(request.raw_headers),
            body,
            _is_repeatable(request.method, path, fields),
            path.startswith("/v1/responses/") or is_set(fields, "previous_response_id"),
        )
        prompt = read_prompt(fields)
        if self._handoff:
            call = await self._handoff.prepare(call, fields, prompt)

        def began() -> None:
            self._metrics.first_byte.observe(time.monotonic() - arrived)

        try:
            return await self._pool.send(
                call, prompt, lambda reply: _pass_back(reply, request, began)
            )
        except UpstreamError as error:
            return _error(502, str(error))

    async def _read_body(self, request: web.BaseRequest) -> bytes | None:
        """None as soon as it is known to be too large."""
        if (request.content_length or 0) > self._max_body_bytes:
            return None
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks = []
        size = 0
        while chunk := await _read_some(request.content):
            size += len(chunk)
            if size > self._max_body_bytes:
                return None
            chunks.append(chunk)
        return b"".join(chunks)

    def _health(self) -> web.Response:
        state: dict[str, Any] = {"engines": _describe(self._pool)}
        if self._handoff:
            state |= {"prefill": _describe(self._handoff.pool), "handoffs": self._handoff.outcomes}
        return web.json_response(state, status=200 if self._pool.is_up() else 503)


async def _read_some(body: aiohttp.StreamReader) -> bytes:
    if (chunk := body.read_nowait()) or body.is_eof():
        return chunk
    async with asyncio.timeout(_STALL_SECONDS):
        return await body.readany()


async def _pass_back(
    reply: Reply, request: web.BaseRequest, began: Callable[[], None]
) -> web.StreamResponse:
    headers = as_text(_passed_on(reply.headers))
    if reply.ended:  # It is all here, so it can leave in one write.
        began()
        return web.Response(status=reply.status, headers=headers, body=await reply.read_all())
    response = web.StreamResponse(status=reply.status, headers=headers)
    response.content_length = reply.length
    try:
        await response.prepare(request)
        chunk = await reply.read_some()
        began()
        while chunk:
            await response.write(chunk)
            chunk = await reply.read_some()
    except (UpstreamError, ConnectionError):
        # A reply that was cut short must not reach the client with a proper end.
        if request.transport:
            request.transport.close()
    return response


def _is_repeatable(method: str, path: str, fields: Fields) -> bool:
    if method != "POST":
        return method in ("GET", "HEAD")
    if path == "/v1/responses":  # It stores by default.
        return bytes(fields.get("store", b"")) == b"false"
    return path in _STATELESS_PATHS and not is_set(fields, "store")


def _passed_on(headers: Sequence[tuple[bytes, bytes]]) -> Headers:
    lists = (value.lower().split(b",") for name, value in headers if name.lower() == b"connection")
    dropped = _NOT_PASSED_ON.union(name.strip() for names in lists for name in names)
    return [each for each in headers if each[0].lower() not in dropped]


def _describe(pool: Pool) -> list[dict[str, Any]]:
    names = ("url", "up", "draining", "in_flight", "requests")
    return [{name: getattr(engine, name) for name in names} for engine in pool.members()]


def _error(status: int, message: str) -> web.Response:
    """In the shape that OpenAI clients read."""
    error = {"message": message, "type": "proxy_error", "param": None, "code": status}
    response = web.json_response({"error": error}, status=status)
    response.force_close()  # Part of the request may be unread.
    return response
