"""The tables that the functions over a config and a name refer to."""

import dataclasses
import threading

from carls_lite import _checks
from carls_lite._credentials import Credentials, Place
from carls_ops._arguments import configs
from carls_ops._base.native import ops
from carls_ops._table.table import Table
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

__all__ = ["add_to_collection", "clear_all_collection", "get_all_collection", "get_table"]


@dataclasses.dataclass
class _Entry:
    name: str
    # None while the name is only registered. Its table then serves to compare configs.
    address: str | None
    given: bytes
    table: Table


_lock = threading.Lock()
_entries: list[_Entry] = []


def get_table(
    var_name: str,
    de_config: DynamicEmbeddingConfig,
    service_address: str = "",
    timeout_ms: int = -1,
) -> Table:
    """Returns the table of this name and address, which is made if it is new.

    Args:
        var_name: The table's name.
        de_config: Must equal the config that the name was first used with, but for
            `candidate_sampler_config`. Without a seed, it adopts the table's.
        service_address: A server's, or empty for this process. Its credentials come from
            `CARLS_TOKEN` and `CARLS_ROOT_CERTIFICATES`.
        timeout_ms: The deadline of the table's calls to a server, from here on.
    """
    address = Place(service_address, timeout_ms).address
    table = _find(var_name, de_config, address, timeout_ms)
    if address and table._backend.is_live:  # An export calls no server.
        ops.carls_set_timeout(table._backend.handles[0], timeout_ms)
    return table


def _find(name: str, config: DynamicEmbeddingConfig, address: str | None, timeout_ms: int) -> Table:
    _checks.table_name("var_name", name)
    given = _checks.instance("de_config", config, DynamicEmbeddingConfig).SerializeToString()

    def make() -> Table:
        return Table.from_proto(
            config,
            name=name,
            service_address=address or "",
            timeout_ms=timeout_ms,
            credentials=Credentials._from_environment() if address else None,
        )

    with _lock:
        for entry in _entries:
            is_here = entry.address == address or None in (entry.address, address)
            if entry.name != name or not is_here:
                continue
            if given != entry.given:
                table = entry.table
                configs.check_same(config, table._config, table.config.seed, f'Table "{name}"')
            if entry.address is None and address is not None:
                entry.table, entry.address = make() if address else entry.table, address
            return entry.table
        _entries.append(_Entry(name, address, given, make()))
        return _entries[-1].table


def configs_at(address: str) -> dict[str, DynamicEmbeddingConfig]:
    """Returns the names that are in use at this address or at none yet, in order."""
    with _lock:
        return {
            entry.name: DynamicEmbeddingConfig.FromString(entry.given)
            for entry in _entries
            if entry.address in (address, None)
        }


def add_to_collection(name: str, config: DynamicEmbeddingConfig) -> None:
    """Registers a name. The functions that take one do so themselves."""
    _find(name, config, None, -1)


def get_all_collection() -> list[tuple[str, DynamicEmbeddingConfig]]:
    """Returns each name and the config that it was first used with, in that order."""
    with _lock:
        return [(entry.name, DynamicEmbeddingConfig.FromString(entry.given)) for entry in _entries]


def clear_all_collection() -> None:
    """Forgets the names, and drops the tables in this process. Those on servers stay.

    A function that is already traced keeps its table.
    """
    with _lock:
        _entries.clear()
