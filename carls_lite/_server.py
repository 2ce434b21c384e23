"""The server, as an object."""

import contextlib
import functools
import logging
import os
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

from carls_lite import _checks, _paths, _server_files
from carls_lite._archive.directory import checked_label
from carls_lite._archive.following import polling
from carls_lite._errors import NotFoundError
from carls_lite._following.mirror import Mirror
from carls_lite._http.host import Host
from carls_lite._native import kernels, load_grpc

_Path = str | os.PathLike[str]
_Self = TypeVar("_Self", bound="Server")
_log = logging.getLogger("carls_ops")
# The seconds between looks. An object store charges for each.
_FOLLOW_EVERY_SECONDS, _FOLLOW_BUCKET_EVERY_SECONDS, _TAGS_EVERY_SECONDS = 0.2, 2.0, 0.5
# A server that drains ends once it has had no call for the first, or else after the second.
_QUIET_SECONDS, _DRAIN_SECONDS = 1.0, 5.0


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
        rows_dir: _Path | None = None,
        train_when_full: bool = False,
        follow: _Path | None = None,
        at: int | str | None = None,
        follow_every: float | None = None,
        tags: Mapping[str, _Path] | None = None,
        http_port: int | None = None,
    ) -> None:
        if not _checks.number("save_every", save_every) > 0:
            raise ValueError(f"save_every is {save_every}, but must be above 0.")
        if not _checks.number("sync_every", sync_every) >= 0:
            raise ValueError(f"sync_every is {sync_every}, but must be at least 0.")
        if _checks.flag("train_when_full", train_when_full) and max_memory is None:
            raise ValueError("train_when_full is True, but there is no max_memory.")
        for name, value in {
            "data_dir": data_dir,
            "train_when_full": train_when_full or None,
        }.items():
            if follow is not None and value is not None:
                raise ValueError(
                    f"{name} is {value!r}, but a server that follows an archive takes no writes."
                )
        for name, given in {"at": at, "follow_every": follow_every, "tags": tags}.items():
            if follow is None and given is not None:
                raise ValueError(f"{name} is {given!r}, but there is no archive to follow.")
        if follow_every is not None and not _checks.number("follow_every", follow_every) > 0:
            raise ValueError(f"follow_every is {follow_every}, but must be above 0.")
        rows_path, limit = _paths.for_rows("rows_dir", rows_dir, max_memory)
        mirror = None
        if follow is not None:
            disk = _paths.readers_disk("rows_dir", rows_dir, max_memory)
            mirror, rows_path = _mirror_of(follow, at, tags or {}, disk), b""
        self._start(
            _checks.instance("host", host, str).removeprefix("[").removesuffix("]"),
            port,
            mirror,
            follow_every,
            None if http_port is None else _checks.integer("http_port", http_port, 0, 65535),
            data_dir=b"" if data_dir is None else _directory(data_dir),
            save_every=save_every,
            sync_every=sync_every,
            token=None if token_file is None else _server_files.read_token(token_file),
            insecure=_checks.flag("insecure", insecure),
            max_memory=limit,
            rows_dir=rows_path,
            train_when_full=train_when_full,
            **_server_files.read_tls(tls_cert, tls_key),
        )

    def _start(
        self,
        host: str,
        port: int,
        mirror: Mirror | None = None,
        every: float | None = None,
        http_port: int | None = None,
        **options: Any,
    ) -> None:
        port = _checks.integer("port", port, 0, 65535)
        settings = kernels.ServerOptions(host, port, **options)
        load_grpc()
        self._host = own = Host(mirror)
        self._http_url: str | None = None
        parts, polls = contextlib.ExitStack(), contextlib.ExitStack()
        parts.push(polls)  # Requests end first, since a look may take long.
        self._stop = functools.partial(_stop, own, parts, threading.RLock(), os.getpid())
        weakref.finalize(self, self._stop)
        try:
            if http_port is not None:  # Its probes answer while the tables load.
                from carls_lite._http.listener import serving  # It takes a while to import.

                settings.check_access()
                self._http_url = parts.enter_context(serving(own, host, http_port, options))
            if mirror:
                mirror.follower.catch_up(NotFoundError)
            views = mirror and list(mirror.views.values())
            self._server = own.server = kernels.Server(settings, views)
            if mirror:
                _follow(mirror, own, every, polls)
        except BaseException:
            self._stop()
            raise

    def _drain(self) -> None:
        """Says that it is stopping, and goes on answering until its clients have gone elsewhere."""
        start, self._host.is_stopping = time.monotonic(), True
        self._server.set_healthy(False)
        while self._http_url and (now := time.monotonic()) < start + _DRAIN_SECONDS:
            if now > max(self._host.busy_at, start) + _QUIET_SECONDS:
                return
            time.sleep(0.02)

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


def _mirror_of(follow: _Path, at: int | str | None, tags: Mapping[str, _Path], disk: Any) -> Mirror:
    if at is not None:
        checked_label("at", at) if isinstance(at, str) else _checks.integer("at", at, 1)
    if not isinstance(tags, Mapping):
        raise _checks.wrong_type("tags", tags, "a dict of paths by their tables' names")
    files = {name: _paths.checked(f"tags[{name!r}]", path) for name, path in tags.items()}
    return Mirror(_paths.checked("follow", follow), at, files, disk)


def _follow(mirror: Mirror, host: Host, every: float | None, polls: contextlib.ExitStack) -> None:
    mirror.host = host
    if not mirror.served.number:
        _log.warning("%s has no version to serve yet, so there is no table.", mirror.directory.path)
        host.server.set_healthy(False)
    is_far = mirror.directory.folder.is_spooled
    every = every or (_FOLLOW_BUCKET_EVERY_SECONDS if is_far else _FOLLOW_EVERY_SECONDS)
    polls.enter_context(polling(mirror.follower.catch_up, every))
    for file in mirror.tag_files.values():
        polls.enter_context(polling(file.look, min(every, _TAGS_EVERY_SECONDS)))


def _stop(host: Host, parts: contextlib.ExitStack, lock: Any, process: int) -> None:
    host.is_stopping = True
    if os.getpid() == process:  # A forked child has none of their threads.
        with lock:  # No caller may go on to the tables while the parts use them.
            parts.close()
    if host.server:
        host.server.stop()


def _directory(value: Any) -> bytes:
    """A data directory needs a lock and renames, which only a mounted file system has."""
    _server_files.path("data_dir", value)
    if (local := _paths.local_path(os.fsdecode(value))) is None:
        raise ValueError(
            f"data_dir is {value!r}, but must be a directory of this machine. To keep a table "
            "there, call its save from a client."
        )
    return os.fsencode(local)
