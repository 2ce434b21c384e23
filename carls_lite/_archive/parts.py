"""What a version holds beside its tables: a model's variables, and its endpoints."""

import hashlib
import io
import zipfile
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Parts(NamedTuple):
    """Those of a new version. What is `None` is carried over."""

    variables: bytes | None = None
    endpoints: Mapping[str, bytes] | None = None
    # Raises if the model has changed while its tables were written.
    check: Callable[[], None] = lambda: None


# Takes a version's variables, if it has any, and whether to restore the optimizers'. It raises
# unless they fit, and returns what assigns them.
Receiver = Callable[[bytes | None, bool], Callable[[], None]]


def mark_of(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little") >> 1


def zipped(entries: Mapping[str, bytes]) -> bytes:
    """Equal entries give equal bytes, so that versions can share the file."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in entries.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def unzipped(data: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
