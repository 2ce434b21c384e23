"""The server, as an object."""

import codecs
import contextlib
import os
import re
import ssl
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from carls_ops import _checks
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
        save_every: The seconds between saves of the tables that have changed.
        tls_cert: A PEM file of the server's certificate, and any that lead to its root.
        tls_key: A PEM file of that certificate's key.
        token_file: A file of one line, which every call must then present.
        insecure: Allows any `host` without TLS and a token.
        max_memory: Bytes, or a size such as `"8GB"`. Past it, the tables gain no rows.
    """

    def __init__(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        data_dir: _Path | None = None,
        save_every: float = 60,
        tls_cert: _Path | None = None,
        tls_key: _Path | None = None,
        token_file: _Path | None = None,
        insecure: bool = False,
        max_memory: int | str | None = None,
    ) -> None:
        if not _checks.number("save_every", save_every) > 0:
            raise ValueError(f"save_every is {save_every}, but must be above 0.")
        self._start(
            _checks.instance("host", host, str).removeprefix("[").removesuffix("]"),
            port,
            data_dir=b"" if data_dir is None else _directory(data_dir),
            save_every=save_every,
            token=None if token_file is None else _read_token(token_file),
            insecure=_checks.flag("insecure", insecure),
            max_memory=0 if max_memory is None else _bytes_of(max_memory),
            **_read_tls(tls_cert, tls_key),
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
    if isinstance(value, str) and (url := re.match(r"([A-Za-z][\w+.-]*)://", value)):
        if url[1] != "file":
            raise ValueError(
                f"data_dir is {value!r}, but must be a directory of this machine. To keep a table "
                "there, call its save from a client."
            )
        value = value[url.end() :]
    return os.fsencode(_path("data_dir", value))


def _path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise _checks.wrong_type(name, value, "a path")
    if not os.fspath(value):
        raise ValueError(f"{name} is '', but must be a path.")
    return Path(value)


def _read_text(path: Path) -> bytes:
    """Returns a file's text as UTF-8, however an editor or a shell saved it."""
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def _read_token(file: _Path) -> bytes:
    token = _read_text(_path("token_file", file))
    try:
        kernels.check_token(token)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    return token


def _read_tls(cert: _Path | None, key: _Path | None) -> dict[str, bytes]:
    if cert is None and key is None:
        return {}
    if cert is None or key is None:
        raise ValueError(f"tls_cert is {cert!r} and tls_key is {key!r}, but TLS needs both.")
    cert, key = _path("tls_cert", cert), _path("tls_key", key)
    chain, secret = (kernels.clean_pem(path.read_bytes()) for path in (cert, key))
    try:  # gRPC would only say that it cannot listen.
        with _unnamed_file(chain) as chain_path, _unnamed_file(secret) as secret_path:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain_path, secret_path, "")
    except ssl.SSLError as error:
        raise ValueError(
            f"tls_cert {cert} and tls_key {key} must be a PEM certificate and its key, without a "
            f"passphrase. OpenSSL says: {error}"
        ) from None
    return {"certificate": chain, "private_key": secret}


@contextlib.contextmanager
def _unnamed_file(data: bytes) -> Iterator[str]:
    """Gives `data` a path, which `ssl` insists on. A key stays off the disk if it can."""
    in_memory = hasattr(os, "memfd_create")  # Pythons built for an old glibc lack it.
    with open(os.memfd_create("pem"), "wb") if in_memory else tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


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
