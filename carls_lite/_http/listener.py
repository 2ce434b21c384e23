"""Runs aiohttp on a thread of its own, and bounds its connections."""

import asyncio
import contextlib
import logging
import resource
import socket
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from aiohttp import web

from carls_lite import _server_files
from carls_lite._errors import with_code
from carls_lite._http import limits
from carls_lite._http.door import Door
from carls_lite._http.host import Host
from carls_lite._http.routes import Routes

# aiohttp would log a traceback for each request that is not HTTP.
_unheard = logging.Logger("carls_ops.http", logging.CRITICAL)


class _Server(web.Server):
    """Drops the connections that wait too long for a request, or longest if there are too many."""

    def __init__(self, routes: Routes) -> None:
        super().__init__(self._handle, handler_cancellation=True, access_log=None, logger=_unheard)
        self._routes = routes
        self._transports: dict[Any, asyncio.Transport] = {}
        self._idle: dict[Any, asyncio.TimerHandle] = {}
        # The log and gRPC need file descriptors too.
        self._most = min(limits.CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._transports[handler] = transport
        self._await_request(handler)
        if len(self._transports) > self._most:
            self._drop(next(iter(self._idle)))

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._forget(handler)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._end_wait(request.protocol)
        try:
            return await self._routes.handle(request)
        finally:
            self._await_request(request.protocol)

    def _await_request(self, handler: Any) -> None:
        if handler in self._transports:
            loop = asyncio.get_running_loop()
            self._idle[handler] = loop.call_later(limits.IDLE_SECONDS, self._drop, handler)

    def _end_wait(self, handler: Any) -> None:
        if timer := self._idle.pop(handler, None):
            timer.cancel()

    def _forget(self, handler: Any) -> asyncio.Transport | None:
        self._end_wait(handler)
        return self._transports.pop(handler, None)

    def _drop(self, handler: Any) -> None:
        if transport := self._forget(handler):
            transport.abort()


@contextlib.contextmanager
def serving(own: Host, host: str, port: int, options: Mapping[str, Any]) -> Iterator[str]:
    """Returns a block in which it serves, with its URL. `options` are those of the gRPC side."""
    tls: dict[str, Any] = {}
    if "certificate" in options:
        context = _server_files.tls_context(options["certificate"], options["private_key"])
        tls = {"ssl": context, "ssl_handshake_timeout": limits.SLOW_SECONDS}
    stopping: Future[None] = Future()
    with (
        _listening(host, port) as listener,
        ThreadPoolExecutor(limits.WORKERS, "carls http") as workers,
        ThreadPoolExecutor(limits.LARGE_WORKERS, "carls http") as large_workers,
    ):
        door = Door(host, listener.getsockname()[0], options.get("token"))
        routes = Routes(own, (workers, large_workers), door)

        async def serve() -> None:
            http = _Server(routes)
            loop = asyncio.get_running_loop()
            accepting = await loop.create_server(http, sock=listener, backlog=256, **tls)
            await asyncio.wrap_future(stopping)
            listener.shutdown(socket.SHUT_RDWR)  # Else a forked child would keep the port.
            accepting.close()
            http.pre_shutdown()
            await http.shutdown(limits.GRACE_SECONDS / 2)  # It waits twice.

        name = f"[{host}]" if ":" in host else host
        url = f"http{'s' * bool(tls)}://{name}:{listener.getsockname()[1]}"
        thread = threading.Thread(
            target=asyncio.run, args=[serve()], name="carls http", daemon=True
        )
        thread.start()
        try:
            yield url
        finally:
            stopping.set_result(None)
            thread.join()


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        message = f"Cannot listen for HTTP on port {port} of {host}: {error.strerror}."
        raise with_code("UNAVAILABLE", message) from None
