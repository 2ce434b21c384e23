"""`carls-ops fit`."""

import dataclasses

import pyarrow as pa
import tensorflow as tf

from carls_ops._archive import Archive
from carls_ops._recommending.columns import Columns, Events
from carls_ops._recommending.recommender import Recommender


def fit(paths: list[str], directory: str, names: dict[str, str]) -> None:
    """Fits a model, or updates the archive's. `names` are those of the columns that were given."""
    try:
        if (archive := Archive(directory))._directory.latest():
            state = (model := Recommender.load(archive))._fitted()
            for role in (role for role in names if getattr(state.columns, role) is None):
                raise ValueError(
                    f"The model in {directory} was fitted without --{role}. To use it, fit into a new archive."
                )
            state.columns = dataclasses.replace(state.columns, **names)
            print(
                f"Updated the model with {model._update(_read(paths, state.columns, True)):,} new events."
            )
        else:
            model, columns = (
                Recommender(),
                dataclasses.replace(Columns("user", "item", None, None, None), **names),
            )
            print(model._fit(columns, _read(paths, columns, False)))
        print(f"Published version {model.publish(archive)} in {directory}.")
    except tf.errors.OpError as error:
        raise OSError(error.message) from None


def _read(paths: list[str], columns: Columns, is_update: bool) -> Events:
    tables = [columns.read_file(path, is_update) for path in paths]
    # Files may give a column different types, and then all are read as text.
    for name in columns.names():
        if len({table[name].type for table in tables if name in table.column_names}) > 1:
            tables = [_as_text(table, name) for table in tables]
    return columns.read(pa.concat_tables(tables, promote_options="default"), is_update)


def _as_text(table: pa.Table, name: str) -> pa.Table:
    if name not in table.column_names:
        return table
    return table.set_column(
        table.column_names.index(name), name, table[name].cast(pa.large_string())
    )
