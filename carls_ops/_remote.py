"""Where a table lives, and the credentials for a server."""

import atexit
import dataclasses
import os

from carls_ops import _checks
from carls_ops._native import kernels

# Python need not destroy a table before it exits.
atexit.register(kernels.send_last_steps)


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
    """A table's arguments about a server, checked. An empty address means this process."""

    address: str = ""
    timeout_ms: int = -1
    credentials: Credentials | None = None

    def __post_init__(self) -> None:
        if _checks.instance("service_address", self.address, str):
            kernels.check_address(os.fsencode(self.address))
        _checks.integer("timeout_ms", self.timeout_ms)
        # Its value is not shown: it may be a bare token.
        if not isinstance(self.credentials, Credentials | None):
            kind = type(self.credentials).__name__
            raise TypeError(f"credentials is a {kind}, but must be a carls.Credentials.")
