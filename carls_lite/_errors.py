"""What is raised, but for a bad argument's `ValueError` or `TypeError`."""


class Error(OSError):
    """A file or a server has failed a call.

    Attributes:
        code: The name of its gRPC status code, such as `"UNAVAILABLE"`.
    """

    code = "UNKNOWN"


class NotFoundError(Error, FileNotFoundError):
    """There is no such file, version or table."""

    code = "NOT_FOUND"


class DataLossError(Error):
    """A file is damaged, or one that belongs to it is missing."""

    code = "DATA_LOSS"


_BY_CODE = {"INVALID_ARGUMENT": ValueError, "NOT_FOUND": NotFoundError, "DATA_LOSS": DataLossError}


def with_code(code: str, message: str) -> Exception:
    error = _BY_CODE.get(code, Error)(message)
    if isinstance(error, Error):
        error.code = code
    return error


def from_status(code: str, message: bytes) -> Exception:
    """The kernels call this."""
    return with_code(code, message.decode(errors="backslashreplace"))
