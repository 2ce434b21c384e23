"""Saves and restores the tables that have names, as CARLS does."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from carls_lite import _checks, _paths
from carls_lite._credentials import Place
from carls_ops import context
from carls_ops._arguments import conversions
from carls_ops._base.native import ops
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

__all__ = ["restore_knowledge_bank", "save_knowledge_bank"]


def save_knowledge_bank(
    output_directory: Any,
    service_address: str = "",
    timeout_ms: int = -1,
    append_timestamp: bool = True,
    var_names: Sequence[str] | None = None,
) -> list[tf.Tensor]:
    """Saves named tables, and returns a path of shape `[1]` for each, as they were registered.

    The path is `<output_directory>/knowledge_bank_data_<n>_<n>_<n>/<name>/` and
    `embedding_store_meta_data.pbtxt`. Beside that file, `table.carls` is what `Table.save` writes.

    Args:
        output_directory: Is created if need be.
        service_address: Whose tables to save; empty for this process. This process writes them.
        timeout_ms: The deadline of calls to a server.
        append_timestamp: `False` leaves out the numbered directory, and replaces an earlier save.
        var_names: The tables to save. By default all.
    """
    configs = context.configs_at(Place(service_address, timeout_ms).address)
    if var_names is not None:
        if isinstance(var_names, str):
            raise _checks.wrong_type("var_names", var_names, "a list of names")
        if unknown := [name for name in var_names if name not in configs]:
            raise ValueError(
                f"var_names holds {unknown}, but the names in use are {list(configs)}."
            )
        configs = {name: config for name, config in configs.items() if name in var_names}
    root = conversions.path("output_directory", output_directory)
    tf.debugging.Assert(root != "", ["output_directory is '', but must name a directory."])
    root = tf.strings.regex_replace(root, "/$", "")
    if _checks.flag("append_timestamp", append_timestamp):
        root += "/" + _new_directory_name()

    paths = []
    for name, config in configs.items():
        directory = root + f"/{_escape(name)}/"
        table = context.get_table(name, config, service_address, timeout_ms)
        table.save(directory + _paths.DATA_FILE)
        # Always the same text, so that replacing the data replaces the save in one move.
        meta_file = directory + _paths.META_FILE
        ops.carls_write_file(meta_file, f'checkpoint_saved_path: "{_paths.DATA_FILE}"\n')
        paths.append(tf.reshape(meta_file, [1]))
    return paths


def restore_knowledge_bank(
    config: DynamicEmbeddingConfig,
    var_name: str,
    saved_path: Any,
    service_address: str = "",
    timeout_ms: int = -1,
) -> None:
    """Overwrites the table of this name from a path that `save_knowledge_bank` returned."""
    if tf.is_tensor(saved_path) and saved_path.shape == [1]:
        saved_path = saved_path[0]
    table = context.get_table(var_name, config, service_address, timeout_ms)
    path = conversions.path("saved_path", saved_path)
    # A meta file stands for the data beside it.
    meta_file = re.escape(_paths.META_FILE) + "$"
    table.restore(tf.strings.regex_replace(path, meta_file, _paths.DATA_FILE))


def _new_directory_name() -> tf.Tensor:
    """Made of ops, so that each call of a traced function gets its own."""
    microseconds, random = ops.carls_fresh_numbers()
    numbers = [microseconds // 10**6, microseconds % 10**6, random % 10**9]
    return tf.strings.join(["knowledge_bank_data", *map(tf.strings.as_string, numbers)], "_")


def _escape(name: str) -> str:
    """Returns one component of a path, which differs for different names."""
    return re.sub(r"[%/\\\x00-\x1f]|^\.(?=\.?\Z)", lambda found: f"%{ord(found[0]):02X}", name)
