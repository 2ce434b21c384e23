"""The server, as an object."""

import os
import re
import weakref
from typing import Any

from carls_ops import _checks, _files, _server_files
from carls_ops._native import kernels

_Path = str | os.PathLike[str]


class Server:
    """Holds tables that programs share by passing its `address` as their `service_address`.

    It serves from threads of this process, from when it is made until `stop`. The arguments are the
    options of `carls-ops serve`.

    >>> with carls.Server() as server:
    ...     writer = carls.Table(2, name="items", service_address=server.address)
    ...     reader = carls.Table(2, name="items", service_address=server.address)
    ...     writer.assign(["tea"], [[1, 2]])
    ...     reader.lookup("tea").numpy().tolist()
    [1.0, 2.0]

    Args:
        host: Where to listen. Another than loopback needs TLS and a token, or `insecure`.
        port: With 0, any free one.
        data_dir: Where tables are loaded from and saved. Without it they end with the server.
        save_every: The seconds between saves of the tables that have changed, which empty the log.
        sync_every: The seconds of writes that a crash of the machine may lose. With 0, each write
            is on the disk before its reply. The end of the process alone loses none.
        tls_cert: A PEM file of the server's certificate, and any that lead to its root.
        tls_key: A PEM file of that certificate's key.
        token_file: A file of one line, which every call must then present.
        insecure: Allows any `host` without TLS and a token.
        max_memory: Bytes, or a size such as `"8GB"`. Past it, the tables gain no rows.
        train_when_full: At `max_memory`, a step trains the rows that exist and leaves its new keys
            out. Otherwise it is refused.
    """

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
    ) -> None:
        if not _checks.number("save_every", save_every) > 0:
            raise ValueError(f"save_every is {save_every}, but must be above 0.")
        if not _checks.number("sync_every", sync_every) >= 0:
            raise ValueError(f"sync_every is {sync_every}, but must be at least 0.")
        if _checks.flag("train_when_full", train_when_full) and max_memory is None:
            raise ValueError("train_when_full is True, but there is no max_memory.")
        self._start(
            _checks.instance("host", host, str).removeprefix("[").removesuffix("]"),
            port,
            data_dir=b"" if data_dir is None else _directory(data_dir),
            save_every=save_every,
            sync_every=sync_every,
            token=None if token_file is None else _server_files.read_token(token_file),
            insecure=_checks.flag("insecure", insecure),
            max_memory=0 if max_memory is None else _bytes_of(max_memory),
            train_when_full=train_when_full,
            **_server_files.read_tls(tls_cert, tls_key),
        )

    def _start(self, host: str, port: int, **options: Any) -> None:
        self._server = kernels.Server(host, _checks.integer("port", port, 0, 65535), **options)
        weakref.finalize(self, self._server.stop)

    @property
    def address(self) -> str:
        """`HOST:PORT`."""
        return self._server.address

    @property
    def port(self) -> int:
        """The port, also where it was left to choose one."""
        return self._server.port

    def stop(self) -> None:
        """Ends the calls and saves the tables. If the save fails, it raises and can be repeated.

        The waiting steps of this process's own tables are applied first.
        """
        self._server.stop()

    def wait(self) -> None:
        """Returns once `stop` has been called."""
        # In short waits, between which Python handles signals.
        while not self._server.await_stop(0.1):
            pass

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def _directory(value: Any) -> bytes:
    """A data directory needs a lock and renames, which only a mounted file system has."""
    _server_files.path("data_dir", value)
    if (local := _files.local_path(os.fsdecode(value))) is None:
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
