"""`carls-ops fit`."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from carls_ops._recommending.columns import TEXT, Columns, Events
from carls_ops._recommending.recommender import Recommender, opened


def fit(paths: list[str], directory: str, names: dict[str, Any]) -> None:
    """Fits a model, or updates the archive's. `names` are those of the columns that were given."""
    try:
        if (archive := opened(directory))._directory.latest():
            state = (model := Recommender.load(archive))._fitted()
            for role in (role for role in names if getattr(state.columns, role) is None):
                raise ValueError(f"{directory} was fitted without --{role}. Start a new archive.")
            state.columns = dataclasses.replace(state.columns, **names)
            texts, events = state.log.texts.fill_null(""), _read(paths, state.columns, True)
            count = model._update(events)
            print(f"Read {len(events.items):,} events, of which {count:,} are new.")
            if not count and state.log.texts.fill_null("") == texts:
                return
        else:
            model, columns = Recommender(), Columns(**names)
            print(model._fit(columns, _read(paths, columns, False)))
        print(f"Published version {model.publish(archive)} in {directory}.")
    except tf.errors.OpError as error:
        raise OSError(error.message) from None


def _read(paths: list[str], columns: Columns, is_update: bool) -> Events:
    """Each file has its own types, and its own spelling of dates."""
    files = [columns.read(columns.read_file(path, is_update), is_update) for path in paths]
    owners, items, times, sessions, texts = zip(*files, strict=True)
    kind = items[0].type if len({own.type for own in items}) == 1 else TEXT
    items, texts = (
        pa.chunked_array([chunk for own in parts for chunk in own.cast(to).chunks], to)
        for parts, to in ((items, kind), (texts, TEXT))
    )
    return Events(np.hstack(owners), items, np.hstack(times), np.hstack(sessions), texts)
