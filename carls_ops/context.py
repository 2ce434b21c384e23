"""The tables that the functions over a config and a name refer to."""

from carls_ops._carls.registry import (
    add_to_collection,
    clear_all_collection,
    get_all_collection,
    get_table,
)

__all__ = ["add_to_collection", "clear_all_collection", "get_all_collection", "get_table"]
