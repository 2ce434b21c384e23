"""Accepts connections, and bounds their number and their time."""

import contextlib
import errno
import resource
import select
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from carls_lite import _server_files
from carls_lite._errors import with_code
from carls_lite._http import limits
from carls_lite._http.connection import Connection
from carls_lite._http.door import Door
from carls_lite._http.host import Host
from carls_lite._http.routes import Routes

_WATCH_EVERY_SECONDS = 0.05
# After any other failure to accept, it is out of descriptors or of threads for now.
_CLIENTS_FAULTS = errno.ECONNABORTED, errno.ECONNRESET, errno.ENOTCONN


class _Listener:
    def __init__(
        self, listening: socket.socket, tls: ssl.SSLContext | None, routes: Routes
    ) -> None:
        self._listening, self._tls, self._routes = listening, tls, routes
        # Also keeps a socket from being closed, and its number from being reused, during a look.
        self._lock = threading.Lock()
        self._threads: dict[Connection, threading.Thread] = {}
        # The log and gRPC need file descriptors too.
        self._most = min(limits.CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        self.is_stopping = False

    def run(self) -> None:
        (arrivals := select.poll()).register(self._listening, select.POLLIN)
        watch_at = 0.0
        while not self.is_stopping:
            if arrivals.poll(1000 * _WATCH_EVERY_SECONDS) and not self.is_stopping:
                try:
                    self._accept()
                except (OSError, RuntimeError) as error:
                    if getattr(error, "errno", None) not in _CLIENTS_FAULTS:
                        time.sleep(_WATCH_EVERY_SECONDS)
            if (now := time.monotonic()) > watch_at:
                watch_at = now + _WATCH_EVERY_SECONDS
                self._watch(now)
        self._end_all()

    def _accept(self) -> None:
        client = self._listening.accept()[0]
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            client = self._tls.wrap_socket(client, server_side=True, do_handshake_on_connect=False)
        new = Connection(client)
        thread = threading.Thread(target=self._serve, args=[new], name="carls http", daemon=True)
        with self._lock:
            if len(self._threads) >= self._most:
                idle = (own for own in self._threads if own.is_idle and not own.is_gone)
                if (longest := min(idle, key=lambda own: own.deadline, default=None)) is None:
                    return client.close()
                longest.give_up()
                longest.shut()
            thread.start()
            self._threads[new] = thread

    def _serve(self, connection: Connection) -> None:
        try:
            with contextlib.suppress(OSError):
                self._routes.serve(connection)
        finally:
            with self._lock:
                del self._threads[connection]
                connection.shut()  # A forked child may hold it too.
                connection.socket.close()

    def _watch(self, now: float) -> None:
        hangups, working = select.poll(), {}
        with self._lock:
            for connection in self._threads:
                if connection.deadline < now:
                    connection.expire()
                elif connection.cancel:
                    hangups.register(connection.socket, select.POLLRDHUP)
                    working[connection.socket.fileno()] = connection
            for descriptor, _ in hangups.poll(0):
                working[descriptor].give_up()

    def _end_all(self) -> None:
        grace_ends = time.monotonic() + limits.GRACE_SECONDS
        while True:
            with self._lock:
                if not (threads := list(self._threads.values())):
                    return
                for connection in self._threads:
                    if connection.is_idle or time.monotonic() > grace_ends:
                        connection.give_up()
                        connection.shut()
            threads[0].join(_WATCH_EVERY_SECONDS)


@contextlib.contextmanager
def serving(own: Host, host: str, port: int, options: Mapping[str, Any]) -> Iterator[str]:
    """Returns a block in which it serves, with its URL. `options` are those of the gRPC side."""
    tls = None
    if "certificate" in options:
        tls = _server_files.tls_context(options["certificate"], options["private_key"])
    with _listening(host, port) as listening:
        address, port = listening.getsockname()[:2]
        listener = _Listener(listening, tls, Routes(own, Door(host, address, options.get("token"))))
        (thread := threading.Thread(target=listener.run, name="carls http", daemon=True)).start()
        try:
            yield f"http{'s' * bool(tls)}://{f'[{host}]' if ':' in host else host}:{port}"
        finally:
            listener.is_stopping = True
            listening.shutdown(socket.SHUT_RDWR)  # Else a forked child would keep the port.
            thread.join()


def _listening(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=1024, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        message = f"Cannot listen for HTTP on port {port} of {host}: {error.strerror}."
        raise with_code("UNAVAILABLE", message) from None
