"""Keras callbacks that know of tables."""

from typing import Any

import keras

from carls_ops._table import Snapshot, Table, tables_in

__all__ = ["EarlyStopping"]


class EarlyStopping(keras.callbacks.EarlyStopping):
    """Keras's `EarlyStopping`, whose `restore_best_weights` also covers the model's tables.

    It keeps a snapshot of each table in memory.

    >>> stop = carls.callbacks.EarlyStopping("val_loss", patience=2,  restore_best_weights=True)
    """

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        super().on_train_begin(logs)
        self._best_tables: list[tuple[Table, Snapshot]] = []

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        best_before = self.best_weights
        super().on_epoch_end(epoch, logs)
        if self.best_weights is not best_before:
            self._best_tables.clear()  # First, so that only one copy is held.
            self._best_tables += [(table, table.snapshot()) for table in tables_in(self.model)]

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        super().on_train_end(logs)
        for table, snapshot in self._best_tables:
            table.restore(snapshot)
        self._best_tables.clear()
