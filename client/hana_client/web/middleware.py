"""ASGI middleware of the web UI: origin checks, a concurrency limit and disconnect handling."""

import asyncio
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; object-src 'none'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade would mix old scripts with new
}
MAX_CONCURRENT_UPLOADS = 4
"""The limit on uploads in memory. Each holds a file of up to 128 MiB, its pixels and a response."""
IDLE_TIMEOUT_S = 20.0
"""The time without any transfer after which an upload is aborted, to release the semaphore."""
CHUNK_BYTES = 1 << 20


class OriginCheckMiddleware:
    """Middleware that rejects an unknown Host header (DNS rebinding) and cross-origin requests."""

    def __init__(self, app: ASGIApp, hosts: Collection[str]) -> None:
        self.app = app
        self.allowed_hosts = {host.strip("[]").lower() for host in (*LOOPBACK_NAMES, *hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(RESPONSE_HEADERS)
            await send(message)

        error_message = self._get_rejection_message(Headers(scope=scope))
        app = PlainTextResponse(error_message, 403) if error_message else self.app
        await app(scope, receive, send_with_headers)

    def _get_rejection_message(self, headers: Headers) -> str | None:
        host = headers.get("host", "").lower()
        try:
            name = urlsplit(f"//{host}").hostname
        except ValueError:
            name = None
        if name not in self.allowed_hosts:
            return "the Host header is not an allowed host name; see hana-client web --allow-host\n"
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return "the Origin header must match the Host header\n"
        return None


class ConcurrencyLimitMiddleware:
    """Middleware that bounds upload memory: a POST body is read only under a semaphore.

    The semaphore is held until the response is sent. Other uploads wait unread in their sockets.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.semaphore = asyncio.Semaphore(MAX_CONCURRENT_UPLOADS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            return await self.app(scope, receive, send)

        async def send_in_chunks(message: Message) -> None:
            # uvicorn buffers each message whole, and applies backpressure only between messages.
            body = message.get("body", b"")
            for start in range(0, len(body), CHUNK_BYTES):
                chunk = {"body": body[start : start + CHUNK_BYTES], "more_body": True}
                await asyncio.wait_for(send({**message, **chunk}), IDLE_TIMEOUT_S)
            await asyncio.wait_for(
                send({**message, "body": b""} if body else message), IDLE_TIMEOUT_S
            )

        async with self.semaphore:
            await self.app(
                scope, lambda: asyncio.wait_for(receive(), IDLE_TIMEOUT_S), send_in_chunks
            )


class DisconnectMiddleware:
    """Middleware that ends a request without a traceback on timeout, disconnect or Ctrl-C."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_responded = False

        async def send_and_record(message: Message) -> None:
            nonlocal has_responded
            has_responded = True
            await send(message)

        try:
            await self.app(scope, receive, send_and_record)
        except TimeoutError, ClientDisconnect, asyncio.CancelledError:
            if not has_responded:
                await Response(None, 503, {"Connection": "close"})(scope, receive, send)
