"""The tables that the functions over a config and a name refer to."""

import dataclasses
import threading

from carls_ops import _checks, _config
from carls_ops._table import Table
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

__all__ = ["add_to_collection", "clear_all_collection", "get_all_collection", "get_table"]


@dataclasses.dataclass(frozen=True)
class _Entry:
    given: bytes
    table: Table


_lock = threading.Lock()
_entries: dict[str, _Entry] = {}


def get_table(
    var_name: str,
    de_config: DynamicEmbeddingConfig,
    service_address: str = "",
    timeout_ms: int = -1,
) -> Table:
    """Returns the table of this name, which is made if the name is new.

    Args:
        var_name: The table's name.
        de_config: Must equal the config that the name was first used with, but for
            `candidate_sampler_config`. Without a seed, it adopts the table's.
        service_address: Must be empty, which means this process.
        timeout_ms: The deadline of calls to a server. A table in this process has none.
    """
    _checks.table_name("var_name", var_name)
    _checks.instance("de_config", de_config, DynamicEmbeddingConfig)
    _checks.integer("timeout_ms", timeout_ms)
    if _checks.instance("service_address", service_address, str):
        raise ValueError(
            f"service_address is {service_address!r}, but must be empty: tables live in this "
            "process."
        )
    given = de_config.SerializeToString()
    with _lock:
        if var_name not in _entries:
            _entries[var_name] = _Entry(given, Table.from_proto(de_config, name=var_name))
        entry = _entries[var_name]
    if given != entry.given:
        existing = entry.table.config
        config = _config.with_defaults(de_config, existing.seed)
        if config.seed == entry.table._config.seed:
            existing.seed = config.seed  # The table had this seed until a restore.
        found = _config.differences(config, existing)
        if found:
            raise ValueError(f'Table "{var_name}" has another config: {"; ".join(found)}.')
    return entry.table


def add_to_collection(name: str, config: DynamicEmbeddingConfig) -> None:
    """Registers a name. The functions that take one do so themselves."""
    get_table(name, config)


def get_all_collection() -> list[tuple[str, DynamicEmbeddingConfig]]:
    """Returns each name and the config that it was first used with, in that order."""
    with _lock:
        return [
            (name, DynamicEmbeddingConfig.FromString(entry.given))
            for name, entry in _entries.items()
        ]


def clear_all_collection() -> None:
    """Forgets the names and drops their tables. A function already traced keeps its table."""
    with _lock:
        _entries.clear()
