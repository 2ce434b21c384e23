"""Answers requests, each on the thread of its connection."""

import contextlib
import json
import logging
import ssl
import threading
import time
import urllib.parse

from carls_lite._errors import Error
from carls_lite._http import calls, limits
from carls_lite._http.connection import Connection, Reply, Request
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


class Routes:
    def __init__(self, host: Host, door: Door) -> None:
        self._host = host
        self._metrics = Metrics(host)
        self._door = door
        self._budget = limits.Budget()
        self._calls: set[calls.Call] = set()
        self._large_calls = threading.Semaphore(limits.LARGE_CALLS)

    def serve(self, connection: Connection) -> None:
        try:
            while (request := connection.next_request()) and self._handle(request, connection):
                pass
        except Refusal as refusal:
            if connection.is_idle:  # Else that request has had its reply.
                connection.send(_refusal_of(refusal), has_body=True, is_last=True)

    def _handle(self, request: Request, connection: Connection) -> bool:
        """Returns whether the connection goes on."""
        start = time.monotonic()
        route, name = _route_of(request.path)
        if route in _CALLS:
            self._host.busy_at = start
        with self._budget.account() as take:
            call = calls.Call(self._host, route, name, take)
            try:
                reply = self._refuse_or_probe(request, route)
                reply = reply or self._run(call, connection.read_body(request, take), connection)
            except Exception as error:
                connection.is_gone |= isinstance(error, ConnectionError | ssl.SSLError)
                reply = Reply(_GIVEN_UP, b"", {}) if connection.is_gone else _refusal_of(error)
            status = _GIVEN_UP if connection.is_gone else reply.status
            self._metrics.note_request(route, status, time.monotonic() - start)
            if status == _GIVEN_UP:
                return False
            if (version := call.version or self._host.version) is not None:
                reply = reply._replace(headers=reply.headers | {"Carls-Version": str(version)})
            # A server that stops sends the client's next request elsewhere.
            goes_on = request.keeps_alive and not self._host.is_stopping
            goes_on &= not connection.is_garbled
            # A body that was refused may be too large, or never come.
            goes_on &= status == 200 or not (status in (408, 413) or "Expect" in request.headers)
            connection.send(reply, request.method != "HEAD", not goes_on)
        return goes_on

    def _refuse_or_probe(self, request: Request, route: str) -> Reply | None:
        """Probes and metrics wait for no call, since they matter most under overload."""
        if route not in _PROBES:
            self._door.check(request.headers)
        if route == "other":
            raise Refusal(404, f"There is no {request.path[:200]}. The routes are {_ROUTES}.")
        verbs = ("POST",) if route in _CALLS and route != "tables" else ("GET", "HEAD")
        if request.method not in verbs:
            reply = _refusal_of(Refusal(405, f"This takes {verbs[0]}, not {request.method}."))
            return reply._replace(headers=reply.headers | {"Allow": ", ".join(verbs)})
        if route != "healthz" and (cause := self._host.why_not_ready()):
            is_empty = self._host.version == 0 and route not in ("metrics", "tables")
            if route == "readyz" or is_empty or self._host.server is None:
                raise Refusal(503, cause)
        if route in _PROBES:
            return Reply(200, b"{}", _JSON)
        if route == "metrics":
            return Reply(200, self._metrics.text(), _PROMETHEUS)
        if request.query:
            raise Refusal(400, f"The URL has the query {request.query[:200]!r}, but takes none.")
        return None

    def _run(self, call: calls.Call, body: bytes, connection: Connection) -> Reply:
        if len(self._calls) >= limits.CALLS:
            raise limits.overloaded()
        self._calls.add(call)
        connection.cancel = call.cancel
        try:
            with self._large_calls if len(body) > limits.FREE_BYTES else contextlib.nullcontext():
                return Reply(200, call.answer(body), _JSON)
        finally:
            connection.cancel = None
            self._calls.remove(call)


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


def _refusal_of(error: Exception) -> Reply:
    if isinstance(error, Refusal):
        status = error.status
    elif isinstance(error, Error):
        status = _STATUS_OF_CODE.get(error.code, 500)
    else:
        status = 400 if isinstance(error, ValueError | TypeError) else 500
    if status == 500:
        _log.error("A request over HTTP failed.", exc_info=error)
    headers = _JSON | _HEADERS_OF_STATUS.get(status, {})
    return Reply(status, json.dumps({"error": str(error)}).encode(), headers)
