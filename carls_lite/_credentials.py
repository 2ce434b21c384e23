"""Where a table lives, and the credentials for a server."""

import dataclasses
import os
from typing import Any

from carls_lite import _checks, _paths
from carls_lite._errors import Error
from carls_lite._native import kernels, load_grpc

_GLANCE_MS = 1000


class Credentials:
    """What a `Table` needs to reach a protected server. No graph, save or message holds them.

    >>> carls.Credentials(token="not shown")
    <carls_ops.Credentials with a token>

    Args:
        token: The text of the server's `--token-file`.
        root_certificates: What to trust the server by: PEM text, or the path of a PEM file. It
            turns TLS on. So does a token for a server on another machine, which without this is
            trusted by the system's certificates.
    """

    def __init__(
        self,
        token: str | bytes | None = None,
        root_certificates: str | bytes | os.PathLike[str] | None = None,
    ) -> None:
        if token is not None:
            if not isinstance(token, str | bytes):
                raise TypeError(f"token is a {type(token).__name__}, but must be a string.")
            kernels.check_token(os.fsencode(token))
        if not isinstance(root_certificates, str | bytes | os.PathLike | None):
            raise _checks.wrong_type("root_certificates", root_certificates, "PEM text or a path")
        self._token = os.fsencode(token or "")
        self._root_certificates = os.fsencode(root_certificates or "")

    @classmethod
    def _from_environment(cls) -> "Credentials":
        return cls(*(value or None for value in kernels.environment_credentials()))

    def __repr__(self) -> str:
        parts = ["a token"] * bool(self._token) + ["certificates"] * bool(self._root_certificates)
        return f"<carls_ops.Credentials with {' and '.join(parts) or 'nothing'}>"


@dataclasses.dataclass(frozen=True)
class Place:
    """A table's arguments about a server or a disk, checked. No address means this process."""

    address: str = ""
    timeout_ms: int = -1
    credentials: Credentials | None = None
    # Whether the table is made if the server lacks it.
    creates: bool = True
    directory: str | os.PathLike[str] | None = None
    max_memory: int | str | None = None

    def __post_init__(self) -> None:
        if _checks.instance("service_address", self.address, str):
            kernels.check_address(os.fsencode(self.address))
        _checks.integer("timeout_ms", self.timeout_ms)
        # Its value is not shown: it may be a bare token.
        if not isinstance(self.credentials, Credentials | None):
            kind = type(self.credentials).__name__
            raise TypeError(f"credentials is a {kind}, but must be a carls.Credentials.")
        if self.max_memory is not None and self.address:
            raise ValueError(
                f"max_memory is {self.max_memory!r}, but the table is on a server. Start that with "
                "--rows-dir and --max-memory."
            )
        if self.max_memory is not None and self.directory is None:
            raise ValueError(f"max_memory is {self.max_memory!r}, but there is no directory.")
        self.disk()

    def disk(self) -> tuple[bytes, int]:
        return _paths.for_rows("directory", self.directory, self.max_memory)

    def client(self, *, brief: bool = False) -> Any:
        """Returns the kernels' `Client`. A `brief` one does not wait for a server that is down."""
        kernels.check_address(os.fsencode(self.address))
        load_grpc()
        given = self.credentials or Credentials()
        secrets = given._token, given._root_certificates
        return kernels.Client(self.address, *secrets, self.timeout_ms, brief)

    def answers_for(self, name: str) -> bool:
        """Whether a call on this table is likely to return at once."""
        try:
            if self.address:
                glance = dataclasses.replace(self, timeout_ms=_GLANCE_MS)
                glance.client(brief=True).config(name.encode())
        except Error:
            return False
        return True
