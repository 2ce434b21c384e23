"""The models of `collaborative.py` and `next_item.py`, with stock tables in place of ours."""

import collaborative
import next_item
import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks.stock_table import StockTable

_STEP = [tf.TensorSpec([None], tf.int64), tf.TensorSpec([])]


def _numbers(keys: tf.Tensor | tf.RaggedTensor) -> tf.Tensor | tf.RaggedTensor:
    return tf.strings.to_number(keys, tf.int64)


class Collaborative(collaborative.Collaborative):
    """`sizes` are the numbers of users and items, with those that only the test has."""

    def __init__(self, lists: dict[str, list[str]], sizes: tuple[int, int]) -> None:
        super().__init__(lists)
        self.names, self.lists = _numbers(self.names), _numbers(self.lists)
        self.users = StockTable(self.users, np.ones(sizes[0], int))
        self.items = StockTable(self.items, np.bincount(self.lists.values, minlength=sizes[1]))

    @tf.function(input_signature=_STEP)
    def train_step(self, places: tf.Tensor, rate: tf.Tensor) -> None:
        tables = self.users, self.items
        with tf.GradientTape() as tape:
            loss = self.loss(places)
        for table, gradient in zip(
            tables, tape.gradient(loss, [t.rows for t in tables]), strict=True
        ):
            table.set_learning_rate(collaborative.LEARNING_RATE * rate)
            table.apply(gradient)


class NextItem(next_item.NextItem):
    def __init__(self, sequences: list[list[str]]) -> None:
        super().__init__(sequences)
        self.events = _numbers(self.events)
        ids = self.events.values.numpy()
        self.items = StockTable(self.items, np.bincount(ids[self.train], minlength=ids.max() + 1))

    @tf.function(input_signature=_STEP)
    def train_step(self, examples: tf.Tensor, rate: tf.Tensor) -> None:
        self.items.set_learning_rate(next_item.TABLE_RATE * rate)
        self.optimizer.learning_rate.assign(next_item.DENSE_RATE * rate)
        with tf.GradientTape() as tape:
            loss = self.loss(examples)
        weights = self.encoder.trainable_variables
        to_rows, *gradients = tape.gradient(loss, [self.items.rows, *weights])
        self.items.apply(to_rows)
        self.optimizer.apply(gradients, weights)

    def index(self) -> carls.Table:
        keys, rows = self.items.to_tensors()
        table = carls.Table(next_item.DIM, key_dtype="int64")
        table.assign(_numbers(keys), rows, counts=self.items.counts(keys))
        return table
