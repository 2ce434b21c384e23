"""What an archive asks of a table, whichever package that is from."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol


class Shard(NamedTuple):
    handle: Any
    # Those in one place are saved at one instant and, unless on a server, restored at one.
    place: Hashable


def is_here(place: object) -> bool:
    """Whether a shard's files are read and written by this process, and not by a cluster's task."""
    return place is None or "/job:localhost" in str(place)


class Piece(NamedTuple):
    """A file for a shard to write. The numbers are those of `calls::Succession`."""

    handle: Any
    path: bytes
    mark: int
    since: int
    spent: int
    optimizer_state: bool


class Chain(NamedTuple):
    """Files for a shard to read: a whole save and its changes, or changes to the shard as it is."""

    handle: Any
    paths: list[bytes]
    optimizer_state: bool


class Shards(Protocol):
    """A table's. The two joint methods also take the shards of other tables of its kind."""

    table: Any  # The user's object.
    server_id: int  # 0 unless it is on a server.
    has_optimizer: bool

    def shards(self) -> list[Shard]: ...
    def config(self) -> bytes: ...
    def save_jointly(self, places: list[list[Piece]]) -> None: ...
    def restore_jointly(self, chains: list[Chain]) -> None:
        """Changes all or none. It is a FAILED_PRECONDITION if changes do not fit their shard."""

    def restore(self, parts: list[bytes], optimizer_state: bool) -> None:
        """Takes a whole save, in any number of shards."""

    def receiving(self, config: bytes, optimizer_state: bool) -> AbstractContextManager["Shards"]:
        """Returns a block with the shards into which a table of that config is restored."""
