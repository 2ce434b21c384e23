"""Answers requests. It runs on the event loop, and leaves all that may be slow to workers."""

import asyncio
import contextlib
import json
import logging
import time
import urllib.parse
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from carls_lite._archive.replicas import Replicas
from carls_lite._errors import Error
from carls_lite._http import calls, limits
from carls_lite._http.door import Door
from carls_lite._http.limits import Refusal
from carls_lite._http.metrics import Metrics

_log = logging.getLogger("carls_ops")
_ROUTES = f"GET /v1/tables, POST /v1/tables/NAME/{{{','.join(calls.METHODS)}}} and GET /metrics"
_STATUS_OF_CODE = {"NOT_FOUND": 404, "RESOURCE_EXHAUSTED": 503, "CANCELLED": 503}
_HEADERS_OF_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_JSON = {"Content-Type": "application/json"}
_PROMETHEUS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
_Take = Callable[[int], None]


class Routes:
    def __init__(
        self, server: Any, replicas: Replicas | None, workers: Executor, door: Door
    ) -> None:
        self._server = server
        self._replicas = replicas
        self._metrics = Metrics(server, replicas)
        self._workers = workers
        self._door = door
        self._budget = limits.Budget()
        self._calls = 0

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        start = time.perf_counter()
        route, table = _route_of(request.rel_url.raw_path)
        with self._budget.account() as take:
            try:
                response = await self._answer(request, route, table, take)
            except Exception as error:
                response = _refusal_of(error)
            self._metrics.note_request(route, response.status, time.perf_counter() - start)
            await _send(request, response)
        return response

    async def _answer(
        self, request: web.BaseRequest, route: str, table: str, take: _Take
    ) -> web.Response:
        self._door.check(request.headers)
        if route == "other":
            raise Refusal(404, f"There is no {request.path[:200]}. The routes are {_ROUTES}.")
        verbs = ("POST",) if route in calls.METHODS else ("GET", "HEAD")
        if request.method not in verbs:
            response = _refusal_of(Refusal(405, f"This takes {verbs[0]}, not {request.method}."))
            response.headers["Allow"] = ", ".join(verbs)
            return response
        # The metrics skip the queue, since they matter most under overload.
        if route == "metrics":
            text = await asyncio.to_thread(self._metrics.text)
            return web.Response(body=text, headers=_PROMETHEUS)
        if query := request.query_string:
            raise Refusal(400, f"The URL has the query {query[:200]!r}, but takes none.")
        if route == "tables":
            tables = await self._run(calls.describe, self._server, self._replicas)
            return web.json_response({"tables": tables})
        body, call = await _read_body(request, take), calls.Call(self._server, self._replicas, take)
        try:
            return web.Response(
                body=await self._run(call.answer, table, route, body), headers=_JSON
            )
        except asyncio.CancelledError:  # The client has gone.
            call.cancel()
            raise

    async def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._calls >= limits.CALLS:
            raise limits.overloaded()
        self._calls += 1
        try:
            return await asyncio.wrap_future(self._workers.submit(function, *arguments))
        finally:
            self._calls -= 1


def _route_of(path: str) -> tuple[str, str]:
    """Returns its label, of which there are few, and the table that it names."""
    if path in ("/metrics", "/v1/tables"):
        return path.rpartition("/")[2], ""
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
