"""Answers requests. It runs on the event loop, and leaves all that may be slow to workers."""

import asyncio
import contextlib
import json
import logging
import time
import urllib.parse
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from aiohttp import web
from aiohttp.http import HttpProcessingError

from carls_lite._errors import Error
from carls_lite._http import calls, limits
from carls_lite._http.door import Door
from carls_lite._http.host import Host
from carls_lite._http.limits import Refusal
from carls_lite._http.metrics import Metrics

_log = logging.getLogger("carls_ops")
_ROUTES = (
    f"POST /v1/endpoints/NAME, POST /v1/tables/NAME/{{{','.join(calls.METHODS)}}}, "
    "and GET /v1/tables, /metrics, /healthz and /readyz"
)
_CALLS, _PROBES = {*calls.METHODS, "tables", "endpoint"}, ("healthz", "readyz")
_GIVEN_UP = 499  # As nginx counts a request whose client has hung up.
_STATUS_OF_CODE = {"NOT_FOUND": 404, "RESOURCE_EXHAUSTED": 503, "CANCELLED": 503}
_HEADERS_OF_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_JSON = {"Content-Type": "application/json"}
_PROMETHEUS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
_Take = Callable[[int], None]


class Routes:
    """`workers` are those for small requests, and those for large ones."""

    def __init__(self, host: Host, workers: Sequence[Executor], door: Door) -> None:
        self._host = host
        self._metrics = Metrics(host)
        self._workers = workers
        self._door = door
        self._budget = limits.Budget()
        self._calls = 0

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        start = time.monotonic()
        route, name = _route_of(request.rel_url.raw_path)
        if route in _CALLS:
            self._host.busy_at = start
        with self._budget.account() as take:
            call, status = calls.Call(self._host, take), _GIVEN_UP
            try:
                response = await self._answer(request, route, name, call, take)
                status = response.status
            except Exception as error:
                status = (response := _refusal_of(error)).status
            except asyncio.CancelledError:  # The client has gone.
                call.cancel()
                raise
            finally:
                self._metrics.note_request(route, status, time.monotonic() - start)
            if (version := call.version or self._host.version) is not None:
                response.headers["Carls-Version"] = str(version)
            if self._host.is_stopping:  # So the client's next request goes elsewhere.
                response.force_close()
            await _send(request, response)
        return response

    async def _answer(
        self, request: web.BaseRequest, route: str, name: str, call: calls.Call, take: _Take
    ) -> web.Response:
        if route not in _PROBES:
            self._door.check(request.headers)
        if route == "other":
            raise Refusal(404, f"There is no {request.path[:200]}. The routes are {_ROUTES}.")
        verbs = ("POST",) if route in _CALLS and route != "tables" else ("GET", "HEAD")
        if request.method not in verbs:
            response = _refusal_of(Refusal(405, f"This takes {verbs[0]}, not {request.method}."))
            response.headers["Allow"] = ", ".join(verbs)
            return response
        if route != "healthz" and (cause := self._host.why_not_ready()):
            is_empty = self._host.version == 0 and route not in ("metrics", "tables")
            if route == "readyz" or is_empty or self._host.server is None:
                raise Refusal(503, cause)
        if route in _PROBES:
            return web.Response(body=b"{}", headers=_JSON)
        # The metrics skip the queue, since they matter most under overload.
        if route == "metrics":
            text = await asyncio.to_thread(self._metrics.text)
            return web.Response(body=text, headers=_PROMETHEUS)
        if query := request.query_string:
            raise Refusal(400, f"The URL has the query {query[:200]!r}, but takes none.")
        body = await _read_body(request, take)
        if self._calls >= limits.CALLS:
            raise limits.overloaded()
        self._calls += 1
        try:
            workers = self._workers[len(body) > limits.FREE_BYTES]
            reply = await asyncio.wrap_future(workers.submit(call.answer, name, route, body))
        finally:
            self._calls -= 1
        return web.Response(body=reply, headers=_JSON)


def _route_of(path: str) -> tuple[str, str]:
    """Returns its label, of which there are few, and the table or endpoint that it names."""
    if path in ("/metrics", "/v1/tables", "/healthz", "/readyz"):
        return path.rpartition("/")[2], ""
    if (name := path.removeprefix("/v1/endpoints/")) != path:
        return "endpoint", urllib.parse.unquote(name, errors="surrogateescape")
    table, _, method = path.removeprefix("/v1/tables/").rpartition("/")
    if path.startswith("/v1/tables/") and method in calls.METHODS:
        return method, urllib.parse.unquote(table, errors="surrogateescape")
    return "other", ""


async def _read_body(request: web.BaseRequest, take: _Take) -> bytes:
    def check(size: int) -> None:
        if size > limits.BODY_BYTES:
            raise Refusal(
                413, f"The body has {size} bytes or more, but may have {limits.BODY_BYTES}."
            )

    async def read() -> bytes:
        body = bytearray()
        while chunk := await request.content.readany():
            check(len(body) + len(chunk))
            take(len(chunk))
            body += chunk
        return bytes(body)

    check(request.content_length or 0)
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    try:
        if request.content.is_eof():
            return await read()
        return await asyncio.wait_for(read(), limits.SLOW_SECONDS)
    except asyncio.TimeoutError:
        raise Refusal(408, f"The body did not arrive within {limits.SLOW_SECONDS:g} s.") from None
    except (HttpProcessingError, web.RequestPayloadError, ConnectionError) as error:
        raise Refusal(400, f"The body cannot be read: {error}") from None


async def _send(request: web.BaseRequest, response: web.Response) -> None:
    """Waits for the client here, so that the reply's bytes stay counted."""
    if (transport := request.transport) is None:
        return
    deadline = asyncio.get_running_loop().call_later(limits.SLOW_SECONDS, transport.abort)
    try:
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await response.write_eof()
    finally:
        deadline.cancel()


def _refusal_of(error: Exception) -> web.Response:
    if isinstance(error, Refusal):
        status = error.status
    elif isinstance(error, Error):
        status = _STATUS_OF_CODE.get(error.code, 500)
    else:
        status = 400 if isinstance(error, ValueError | TypeError) else 500
    if status == 500:
        _log.error("A request over HTTP failed.", exc_info=error)
    headers = _JSON | _HEADERS_OF_STATUS.get(status, {})
    response = web.Response(text=json.dumps({"error": str(error)}), status=status, headers=headers)
    if status in (408, 413):
        response.force_close()
    return response
