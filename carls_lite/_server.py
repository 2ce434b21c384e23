"""The server, as an object."""

import contextlib
import functools
import logging
import os
import re
import threading
import weakref
from typing import Any, TypeVar

from carls_lite import _checks, _paths, _server_files
from carls_lite._archive.directory import Directory
from carls_lite._archive.following import following
from carls_lite._archive.replicas import Replicas
from carls_lite._native import kernels, load_grpc

_Path = str | os.PathLike[str]
_Self = TypeVar("_Self", bound="Server")
_log = logging.getLogger("carls_ops")
_FOLLOW_EVERY_SECONDS = 0.2


class Server:
    """`carls_ops.Server` describes it."""

    def __init__(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        data_dir: _Path | None = None,
        save_every: float = 60,
        sync_every: float = 1,
        tls_cert: _Path | None = None,
        tls_key: _Path | None = None,
        token_file: _Path | None = None,
        insecure: bool = False,
        max_memory: int | str | None = None,
        train_when_full: bool = False,
        follow: _Path | None = None,
        http_port: int | None = None,
    ) -> None:
        if not _checks.number("save_every", save_every) > 0:
            raise ValueError(f"save_every is {save_every}, but must be above 0.")
        if not _checks.number("sync_every", sync_every) >= 0:
            raise ValueError(f"sync_every is {sync_every}, but must be at least 0.")
        if _checks.flag("train_when_full", train_when_full) and max_memory is None:
            raise ValueError("train_when_full is True, but there is no max_memory.")
        for name, value in {"data_dir": data_dir, "max_memory": max_memory}.items():
            if follow is not None and value is not None:
                raise ValueError(
                    f"{name} is {value!r}, but a server that follows an archive takes no writes."
                )
        self._start(
            _checks.instance("host", host, str).removeprefix("[").removesuffix("]"),
            port,
            None if follow is None else Replicas(Directory(_paths.checked("follow", follow))),
            None if http_port is None else _checks.integer("http_port", http_port, 0, 65535),
            data_dir=b"" if data_dir is None else _directory(data_dir),
            save_every=save_every,
            sync_every=sync_every,
            token=None if token_file is None else _server_files.read_token(token_file),
            insecure=_checks.flag("insecure", insecure),
            max_memory=0 if max_memory is None else _bytes_of(max_memory),
            train_when_full=train_when_full,
            **_server_files.read_tls(tls_cert, tls_key),
        )

    def _start(
        self,
        host: str,
        port: int,
        replicas: Replicas | None = None,
        http_port: int | None = None,
        **options: Any,
    ) -> None:
        port = _checks.integer("port", port, 0, 65535)
        load_grpc()
        if replicas and replicas.directory.numbers():
            replicas.go_to(None)
        elif replicas:
            _log.warning("%s has no version yet, so there is no table.", replicas.directory.path)
        views = replicas and list(replicas.views.values())
        self._server = kernels.Server(host, port, replicas=views, **options)
        self._http_url: str | None = None
        parts = contextlib.ExitStack()
        self._stop = functools.partial(_stop, self._server, parts, threading.RLock(), os.getpid())
        weakref.finalize(self, self._stop)
        try:
            if replicas:
                replicas.server = self._server
                parts.enter_context(following(replicas, _FOLLOW_EVERY_SECONDS))
            if http_port is not None:
                from carls_lite._http import serving  # Its libraries take a while to import.

                http = serving(self._server, replicas, host, http_port, options)
                self._http_url = parts.enter_context(http)
        except BaseException:
            self._stop()
            raise

    @property
    def address(self) -> str:
        """`HOST:PORT`."""
        return self._server.address

    @property
    def port(self) -> int:
        """The port, also where it was left to choose one."""
        return self._server.port

    @property
    def http_url(self) -> str | None:
        """Such as `http://127.0.0.1:8080`, or `None` without an `http_port`."""
        return self._http_url

    def stop(self) -> None:
        """Ends the calls and saves the tables. If the save fails, it raises and can be repeated.

        The waiting steps of this process's own tables are applied first.
        """
        self._stop()

    def wait(self) -> None:
        """Returns once `stop` has been called."""
        # In short waits, between which Python handles signals.
        while not self._server.await_stop(0.1):
            pass

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def _stop(server: Any, parts: contextlib.ExitStack, lock: Any, process: int) -> None:
    if os.getpid() == process:  # A forked child has none of their threads.
        with lock:  # No caller may go on to the tables while the parts use them.
            parts.close()
    server.stop()


def _directory(value: Any) -> bytes:
    """A data directory needs a lock and renames, which only a mounted file system has."""
    _server_files.path("data_dir", value)
    if (local := _paths.local_path(os.fsdecode(value))) is None:
        raise ValueError(
            f"data_dir is {value!r}, but must be a directory of this machine. To keep a table "
            "there, call its save from a client."
        )
    return os.fsencode(local)


def _bytes_of(size: int | str) -> int:
    """Reads kB, MB, GB and TB as powers of 1,000, and KiB or a bare K as powers of 1,024."""
    if isinstance(size, str):
        found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?B|I)?|B)?", size.strip().upper())
        if not found:
            raise ValueError(f"max_memory is {size!r}, but must be a size such as 512MB or 8GiB.")
        number, prefix, ending = found.groups()
        power = "KMGT".index(prefix) + 1 if prefix else 0
        size = int(float(number) * (1000 if ending == "B" else 1024) ** power)
    return _checks.integer("max_memory", size, 1)
