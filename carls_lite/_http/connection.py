"""One client's connection, on a thread of its own. llhttp parses its requests.

That thread also answers them: an event loop, and the hop from it to a worker, would take several
times as long as a small search does.
"""

import collections
import contextlib
import functools
import http
import math
import socket
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from wsgiref.handlers import format_date_time

import httptools

from carls_lite._http import limits
from carls_lite._http.limits import Refusal

_date = functools.lru_cache(1)(format_date_time)
_PHRASES = {status.value: status.phrase for status in http.HTTPStatus}


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict[str, str]  # By names such as Content-Length.
    keeps_alive: bool


class Reply(NamedTuple):
    status: int
    body: bytes
    headers: dict[str, str]


class _Parser:
    """Turns bytes into events: a request's head, the pieces of its body, and then `None`."""

    def __init__(self) -> None:
        self.events: collections.deque[Request | bytes | None] = collections.deque()
        self.on_body = self.events.append
        self._parser = httptools.HttpRequestParser(self)
        self.on_message_begin()

    def on_message_begin(self) -> None:
        self._url = b""
        self._headers: dict[str, str] = {}

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode().title()] = value.decode(errors="surrogateescape").strip()

    def on_headers_complete(self) -> None:
        url, parser = httptools.parse_url(self._url), self._parser
        path, query = (
            (own or b"").decode(errors="surrogateescape") for own in (url.path, url.query)
        )
        keeps_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        method, headers = parser.get_method().decode(), self._headers
        self.events.append(Request(method, path, query, headers, keeps_alive))
        self._headers = {}  # Those after a body in chunks are passed over.
        self._framing = headers

    def on_message_complete(self) -> None:
        self.events.append(None)

    def feed(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # Java offers HTTP/2 so, and llhttp then skips the body. A plain head brings it back.
            names = self._framing.keys() & {"Content-Length", "Transfer-Encoding"}
            lines = "".join(f"{name}: {self._framing[name]}\r\n" for name in names)
            place = len(self.events) - 1
            self._parser = httptools.HttpRequestParser(self)
            self.feed(f"POST / HTTP/1.1\r\n{lines}\r\n".encode(errors="surrogateescape"))
            del self.events[place], self.events[place]
            self.feed(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            raise Refusal(400, f"This is not HTTP: {error}.") from None


class Connection:
    """Another thread keeps its time limits, and looks out for a client that hangs up."""

    def __init__(self, client: socket.socket) -> None:
        self.socket = client
        self.is_idle = True
        self.deadline = time.monotonic() + limits.IDLE_SECONDS
        # While a request is worked on: what ends that work.
        self.cancel: Callable[[], None] | None = None
        self.is_gone = self.is_garbled = self._is_late = self._in_body = False
        self._parser = _Parser()

    def expire(self) -> None:
        """The first time it only ends the reading, so that a slow body gets its refusal."""
        was_late, self._is_late, self.deadline = self._is_late, True, time.monotonic() + 1
        self.shut(socket.SHUT_RDWR if was_late else socket.SHUT_RD)

    def give_up(self) -> None:
        self.is_gone = True
        if cancel := self.cancel:
            cancel()

    def shut(self, how: int = socket.SHUT_RDWR) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, how)  # Under any TLS.

    def next_request(self) -> Request | None:
        """Returns `None` once there will be no other."""
        if self._in_body:  # That of a request which was refused.
            collections.deque(self._pieces(), 0)
        self.is_idle, self.deadline = True, time.monotonic() + limits.IDLE_SECONDS
        if not self._await_event():
            return None
        self.is_idle, self._in_body = False, True
        self.deadline = time.monotonic() + limits.SLOW_SECONDS
        return self._parser.events.popleft()  # type: ignore[return-value]

    def read_body(self, request: Request, take: Callable[[int], None]) -> bytes:
        _check_size(int(request.headers.get("Content-Length", 0)))
        if request.headers.get("Expect", "").lower() == "100-continue":
            self.socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        pieces = []
        for piece in self._pieces():
            take(len(piece))
            pieces.append(piece)
        self.deadline = math.inf
        return b"".join(pieces)

    def send(self, reply: Reply, has_body: bool, is_last: bool) -> None:
        lines = "".join(f"{name}: {value}\r\n" for name, value in reply.headers.items())
        lines += "Connection: close\r\n" * is_last
        lines += f"Date: {_date(int(time.time()))}\r\nContent-Length: {len(reply.body)}\r\n"
        head = f"HTTP/1.1 {reply.status} {_PHRASES[reply.status]}\r\n{lines}\r\n".encode()
        self.deadline = time.monotonic() + limits.SLOW_SECONDS
        is_small = len(reply.body) <= limits.FREE_BYTES
        self.socket.sendall(head + reply.body if has_body and is_small else head)
        if has_body and not is_small:
            self.socket.sendall(reply.body)
        if is_last:  # To close with bytes unread would reset the connection, and lose the reply.
            self.is_idle = True
            self.shut(socket.SHUT_WR)
            while socket.socket.recv(self.socket, 1 << 16):
                pass

    def _pieces(self) -> Iterator[bytes]:
        size = 0
        while self._await_event():
            if not isinstance(piece := self._parser.events.popleft(), bytes):
                self._in_body = False
                return
            _check_size(size := size + len(piece))
            yield piece
        if self._is_late:
            raise Refusal(408, f"The body did not arrive within {limits.SLOW_SECONDS:g} s.")
        raise ConnectionAbortedError("The client has hung up.")

    def _await_event(self) -> bool:
        """Returns `False` if the connection ends first."""
        most_bytes = limits.HEAD_BYTES
        while not self._parser.events:
            if most_bytes <= 0:
                raise Refusal(431, f"The headers have over {limits.HEAD_BYTES} bytes.")
            if not (data := self.socket.recv(1 << 16)):
                return False
            most_bytes -= len(data)
            self.is_garbled = True  # Unless the parser takes it.
            self._parser.feed(data)
            self.is_garbled = False
        return True


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise Refusal(413, f"The body has {size} bytes or more, but may have {limits.BODY_BYTES}.")
