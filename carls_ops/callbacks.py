"""Keras callbacks that know of tables."""

import os
import types
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from carls_lite import _checks, _paths
from carls_ops._models.parts import save_model, tables_in
from carls_ops._table import keras_saving
from carls_ops._table.table import Table

__all__ = ["EarlyStopping", "LearningRateSchedule", "ModelCheckpoint", "TableSummary"]


class EarlyStopping(keras.callbacks.EarlyStopping):
    """The same as Keras's, whose `restore_best_weights` keeps a copy of each table in memory.

    >>> stop = carls.callbacks.EarlyStopping("val_loss", patience=2, restore_best_weights=True)
    """


class ModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Keras's `ModelCheckpoint`, through `carls.save_model`: a failed save spares the last file.

    >>> checkpoint = carls.callbacks.ModelCheckpoint("best.keras", save_best_only=True)
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        keras_saving.check_checkpoint(self)

    def _save_model(self, *arguments: Any, **keywords: Any) -> None:
        model = self.model

        def save(path: str, **_: bool) -> None:
            save_model(model, path)

        self.set_model(types.SimpleNamespace(save=save, save_weights=save))
        try:
            super()._save_model(*arguments, **keywords)
        finally:
            self.set_model(model)


class LearningRateSchedule(keras.callbacks.Callback):
    """Before each batch, sets a table's learning rate to `schedule(table.step)`.

    The rate of the model's optimizer then has no effect on the table. A rate of 0, where
    warm-ups start and decays end, becomes the least that a table takes.

    >>> decay = keras.optimizers.schedules.CosineDecay(0.1, decay_steps=10_000)
    >>> callback = carls.callbacks.LearningRateSchedule(carls.Table(8), decay)

    Args:
        table: The table. With `steps_per_execution`, its rate is set once for that many batches.
        schedule: One of `keras.optimizers.schedules`, or any function of a scalar tensor.
    """

    def __init__(self, table: Table, schedule: Callable[[tf.Tensor], Any]) -> None:
        super().__init__()
        self.table = _checks.instance("table", table, Table)
        if not callable(schedule):
            raise _checks.wrong_type("schedule", schedule, "a schedule or a function of the step")
        self.schedule = schedule
        is_traceable = isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule)
        self._update = tf.function(self._set_rate) if is_traceable else self._set_rate

    def _set_rate(self) -> None:
        rate = tf.cast(self.schedule(self.table.step), tf.float32)
        self.table.set_learning_rate(tf.where(rate == 0, np.finfo(np.float32).tiny, rate))

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        self._update()


class TableSummary(keras.callbacks.Callback):
    """Writes the figures of the model's tables for TensorBoard, at each table's own step.

    Under a table's name are the scalars `rows`, `bytes`, `admissions` and `evictions`, and the
    histograms `values`, `gradients` and `updates`, each of up to 65,536 numbers from rows spread
    evenly. The last two are of the rows that the batch trained. Other batches call no table.

    >>> summary = carls.callbacks.TableSummary("logs", every=50)

    Args:
        log_dir: Where to write the event file.
        every: The number of batches from one summary to the next.
    """

    def __init__(self, log_dir: str | os.PathLike[str], *, every: int = 100) -> None:
        super().__init__()
        self.log_dir = _paths.checked("log_dir", log_dir, takes_bytes=False)
        self.every = _checks.integer("every", every, 1)
        self._batches = 0
        self._watched: list[Table] = []

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._writer = tf.summary.create_file_writer(self.log_dir)

    # A hook at the end of a batch would make Keras wait for every batch's logs.
    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        self._write()
        before = self._batches
        self._batches += self.model.steps_per_execution
        if before // self.every != self._batches // self.every:
            self._watched = tables_in(self.model)
            for table in self._watched:
                table._backend.take_report(True)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._write()

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._write()
        self._writer.close()

    def _write(self) -> None:
        while self._watched:
            table = self._watched.pop()
            report = table._backend.take_report(False)
            stats = table.stats()
            step = stats.pop("step")
            stats = {name: own for name, own in stats.items() if isinstance(own, int | float)}
            # These ops, unlike tf.summary.scalar, work where TensorBoard is not installed.
            summaries = [
                tf.raw_ops.ScalarSummary(tags=f"{table.name}/{name}", values=float(value))
                for name, value in stats.items()
            ] + [
                tf.raw_ops.HistogramSummary(tag=f"{table.name}/{name}", values=values)
                for name, values in report.items()
                if len(values)
            ]
            with self._writer.as_default(), tf.summary.record_if(True):
                tf.summary.experimental.write_raw_pb(summaries, step=step)
            self._writer.flush()
