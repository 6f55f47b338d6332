"""The web UI's server: its static files, and a thin API over the Python client.

It is stateless. Each request includes its image, which stays in memory only until the response is
sent and has no URL, so no user can fetch another's image.
"""

import asyncio
import json
import mimetypes
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from hana.cli.command import escape_unprintable
from hana.errors import (
    HanaError,
    InvalidInput,
    Overloaded,
    TimedOut,
    TooLarge,
    Unavailable,
    UsageError,
)
from hana.settings import FADING_MODELS, MAX_BATCH, Fading
from hana_client.api import Client, require_serving
from hana_client.result import Request, Result
from hana_client.web.middleware import (
    ConcurrencyLimitMiddleware,
    DisconnectMiddleware,
    OriginCheckMiddleware,
)
from hana_client.web.settings import (
    FlagValues,
    SettingError,
    build_download_name,
    build_request,
    build_send_command,
)
from hana_client.web.stream_plots import build_stream_plot_data
from hana_imaging.files import MAX_FILE_BYTES, validate_file_size
from hana_imaging.read import Pixels, decode_image
from hana_imaging.write import encode_image

STATIC_DIRECTORY = Path(__file__).with_name("static")
MAX_BMP_PIXELS = 1 << 20
"""The largest result that is sent as BMP. PNG encoding would add a third to its latency."""
MAX_CHECK_BYTES = 1 << 20


def create_app(
    client: Client, hosts: Collection[str] = (), connection_arguments: Sequence[str] = ()
) -> Starlette:
    """Create the ASGI application of the web UI.

    Args:
        client: The connection to the link.
        hosts: The allowed Host header values, in addition to the loopback names.
        connection_arguments: The flags that connect a `send` command to the same link.
    """
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry often says text/plain
    api = ApiHandlers(client, connection_arguments)
    return Starlette(
        routes=[
            Route("/api/about", api.get_about),
            Route("/api/link", api.get_link_info),
            Route("/api/picture", api.convert_image, methods=["POST"]),
            Route("/api/send", api.send_image, methods=["POST"]),
            Route("/api/score", api.score_image, methods=["POST"]),
            Route("/api/check", api.validate_settings, methods=["POST"]),
            Mount("/", StaticFiles(directory=STATIC_DIRECTORY, html=True)),
        ],
        middleware=[
            Middleware(OriginCheckMiddleware, hosts),
            Middleware(DisconnectMiddleware),
            Middleware(ConcurrencyLimitMiddleware),
        ],
        exception_handlers={HanaError: _handle_error},
    )


class ApiHandlers:
    """The HTTP handlers that static/js/api.js calls. Blocking work runs in a thread pool."""

    def __init__(self, client: Client, connection_arguments: Sequence[str]) -> None:
        self.client = client
        self.connection_arguments = connection_arguments

    def get_about(self, _: HttpRequest) -> Response:
        """Return the metadata that needs no link.

        It includes the error message for an oversized file, which the browser rejects itself.
        """
        metadata: dict[str, Any] = {
            "fading": FADING_MODELS,
            "ofdm": [name for name in FADING_MODELS if Fading(model=name).is_ofdm],
            "file_bytes": MAX_FILE_BYTES,
        }
        try:
            validate_file_size(MAX_FILE_BYTES + 1)
        except TooLarge as error:
            metadata["file_refusal"] = str(error)
        return JSONResponse(metadata)

    def get_link_info(self, _: HttpRequest) -> Response:
        """Return the link's model names, version and device, if all its services are serving."""
        info = self.client.get_info()
        require_serving(self.client.get_health())
        systems = list(dict.fromkeys(weights["name"] for weights in info["models"]))
        return JSONResponse(
            {"systems": systems, **{key: info[key] for key in ("version", "device")}}
        )

    async def convert_image(self, http_request: HttpRequest) -> Response:
        """Convert an image in any format that `send` reads to PNG.

        Args:
            http_request: The file as the body, and its `name` in the query.
        """

        def convert_to_png(data: bytes) -> Response:
            pixels = decode_image(data)
            return _build_image_response(
                {"width": pixels.shape[1], "height": pixels.shape[0]}, pixels
            )

        with _prefix_errors(http_request.query_params.get("name", "image")):
            return await run_in_threadpool(convert_to_png, await _read_upload(http_request))

    async def send_image(self, http_request: HttpRequest) -> Response:
        """Transmit an image, and return the received image with its metrics and plot data.

        Args:
            http_request: The file as the body, and its `name` and the flags in the query.
        """
        name, flags = _parse_query(http_request)
        result = await self._transmit_image(http_request, trace=True)

        def build_response() -> Response:
            metadata = result.to_dict() | {
                "seed": str(result.seed),  # JavaScript would round a large one
                "command": build_send_command(name, flags, self.connection_arguments),
                "download_name": build_download_name(name, flags),
                "streams": build_stream_plot_data(result),
            }
            is_small = result.width * result.height <= MAX_BMP_PIXELS
            return _build_image_response(metadata, result.pixels, "bmp" if is_small else "png")

        return await run_in_threadpool(build_response)

    async def score_image(self, http_request: HttpRequest) -> Response:
        """Transmit an image and return only its metrics, for one point of the PSNR curve.

        Args:
            http_request: As for `send_image`.
        """
        return JSONResponse((await self._transmit_image(http_request, trace=False)).to_dict())

    async def validate_settings(self, http_request: HttpRequest) -> Response:
        """Return the error that sending would give for each set of flags, or null.

        Args:
            http_request: A JSON list of flag sets as the body, and the image's `width` and `height`
                in the query.
        """
        body = bytearray()
        async for chunk in http_request.stream():
            body += chunk
            if len(body) > MAX_CHECK_BYTES:
                raise TooLarge(f"the settings are past the limit of {MAX_CHECK_BYTES >> 20} MiB")
        try:
            width, height = (int(http_request.query_params[key]) for key in ("width", "height"))
            candidates = [
                {key: str(value) for key, value in flags.items()} for flags in json.loads(body)
            ]
        except (KeyError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(
                "expected integer width and height parameters and a JSON list of settings"
            ) from error
        return JSONResponse(
            await run_in_threadpool(self._validate_flags, candidates, width, height)
        )

    async def _transmit_image(self, http_request: HttpRequest, trace: bool) -> Result:
        name, flags = _parse_query(http_request)
        with _prefix_errors(name):
            data = await _read_upload(http_request)
        request = build_request(data, flags, trace)
        cancellation: Future[None] = Future()
        disconnect = asyncio.create_task(_wait_for_disconnect(http_request))
        disconnect.add_done_callback(lambda _: cancellation.set_result(None))
        try:
            return await run_in_threadpool(self.client.send_request, request, cancellation)
        except CancelledError as error:
            raise ClientDisconnect from error
        finally:
            disconnect.cancel()

    def _validate_flags(
        self, candidates: Sequence[FlagValues], width: int, height: int
    ) -> list[dict[str, Any] | None]:
        errors: dict[int, Exception] = {}
        requests: dict[int, Request] = {}
        for index, flags in enumerate(candidates):
            try:
                requests[index] = build_request(b"", flags)
            except UsageError as error:
                errors[index] = error
        for batch in batched(requests, MAX_BATCH, strict=False):
            error_messages = self.client.validate_requests(
                [requests[index] for index in batch], width, height
            )
            for index, message in zip(batch, error_messages, strict=True):
                if message:
                    errors[index] = InvalidInput(message)
        return [
            _describe_error(errors[index])[0] if index in errors else None
            for index in range(len(candidates))
        ]


async def _wait_for_disconnect(http_request: HttpRequest) -> None:
    """Return when the browser aborts `http_request`, whose body must have been read."""
    while True:
        with suppress(TimeoutError):  # the middleware's timeout is meant for stalled uploads
            if (await http_request.receive())["type"] == "http.disconnect":
                return


def _parse_query(http_request: HttpRequest) -> tuple[str, FlagValues]:
    flags = dict(http_request.query_params)
    return flags.pop("name", "image"), flags


async def _read_upload(http_request: HttpRequest) -> bytes:
    """Read the body, which is the raw file. A multipart form would be spooled to disk."""
    validate_file_size(int(http_request.headers.get("content-length", 0)))
    chunks = []
    size = 0
    async for chunk in http_request.stream():
        chunks.append(chunk)
        validate_file_size(size := size + len(chunk))
    return b"".join(chunks)


@contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    """Prefix input errors with the file's `name`, as `send` does."""
    try:
        yield
    except InvalidInput as error:
        raise type(error)(f"{name}: {error}") from error


def _build_image_response(
    metadata: dict[str, Any], pixels: Pixels, image_format: str = "png"
) -> Response:
    """Concatenate JSON and an image in one response, so that they arrive atomically."""
    json_bytes = json.dumps(
        metadata | {"media_type": f"image/{image_format}"}, separators=(",", ":")
    ).encode()
    return Response(
        json_bytes + encode_image(pixels, f".{image_format}"),
        media_type="application/octet-stream",
        headers={"Facts-Length": str(len(json_bytes))},
    )


def _handle_error(_: HttpRequest, error: Exception) -> Response:
    return JSONResponse(*_describe_error(error))


def _describe_error(error: Exception) -> tuple[dict[str, Any], int]:
    """Return the JSON body and HTTP status. `kind` and `settings` select where the UI shows it."""
    match error:
        case UsageError():
            kind = "setting"
            status = 400
        case Unavailable() | Overloaded():
            kind = "down"
            status = 503
        case InvalidInput():
            kind = "refused"
            status = 413 if isinstance(error, TooLarge) else 422
        case _:
            kind = "refused"
            status = 504 if isinstance(error, TimedOut) else 502
    flag_names = error.flag_names if isinstance(error, SettingError) else []
    return {"kind": kind, "message": escape_unprintable(str(error)), "settings": flag_names}, status
