"""Reads the token and the TLS files that a server is given."""

import contextlib
import os
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings

from carls_lite import _paths
from carls_lite._native import kernels

_Path = str | os.PathLike[str]


def path(name: str, value: Any) -> Path:
    return Path(_paths.checked(name, value, takes_bytes=False))


def read_token(file: _Path) -> bytes:
    token = webencodings.decode(path("token_file", file).read_bytes(), "utf-8")[0].encode()
    try:
        kernels.check_token(token)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    return token


def read_tls(cert: _Path | None, key: _Path | None) -> dict[str, bytes]:
    if cert is None and key is None:
        return {}
    if cert is None or key is None:
        raise ValueError(f"tls_cert is {cert!r} and tls_key is {key!r}, but TLS needs both.")
    cert, key = path("tls_cert", cert), path("tls_key", key)
    chain, secret = (kernels.clean_pem(file.read_bytes()) for file in (cert, key))
    try:  # gRPC would only say that it cannot listen.
        tls_context(chain, secret)
    except ssl.SSLError as error:
        raise ValueError(
            f"tls_cert {cert} and tls_key {key} must be a PEM certificate and its key, without a "
            f"passphrase. OpenSSL says: {error}"
        ) from None
    return {"certificate": chain, "private_key": secret}


def tls_context(chain: bytes, secret: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with _unnamed_file(chain) as chain_path, _unnamed_file(secret) as secret_path:
        context.load_cert_chain(chain_path, secret_path, "")
    return context


@contextlib.contextmanager
def _unnamed_file(data: bytes) -> Iterator[str]:
    """Gives `data` a path, which `ssl` insists on. A key stays off the disk if it can."""
    in_memory = hasattr(os, "memfd_create")  # Pythons built for an old glibc lack it.
    with open(os.memfd_create("pem"), "wb") if in_memory else tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"
