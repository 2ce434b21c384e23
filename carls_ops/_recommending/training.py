"""Trains a tower. An example is a visit, which is predicted from what its owner took before."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from carls_lite import _history, _progress
from carls_ops._recommending.log import Log
from carls_ops._recommending.tower import MOST_TARGETS, Tower

_DENSE_RATE = 0.003
# Small data takes smaller batches, to have this many steps in an epoch.
_BATCH, _LEAST_STEPS = 1024, 24
# As a share of all events.
_HALF_LIFE = 0.2


class Recipe(NamedTuple):
    learning_rate: float
    # They cost little where one set of scores serves many targets.
    negatives: int
    # An example weighs the number of its targets to this power.
    power: float
    # What the oldest visits weigh, where the latest weigh 1 more. A sequence's own last items tell
    # the season, but baskets are far apart.
    oldest: float
    # Large data takes fewer epochs, to see about so many events.
    most_epochs: int
    least_epochs: int
    events: int


RECIPES = {
    "sets": Recipe(0.2, 12_288, 1.0, 1.0, 50, 4, 100_000_000),
    "baskets": Recipe(0.1, 3072, 0.5, 0.1, 20, 2, 50_000_000),
    "sequences": Recipe(0.1, 3072, 0.0, 2.0, 15, 1, 10_000_000),
}


class Trainer:
    def __init__(self, tower: Tower, kind: str, random: np.random.Generator) -> None:
        self._tower, self._recipe, self._random = tower, RECIPES[kind], random
        self._optimizer = keras.optimizers.Adam(_DENSE_RATE)
        whole, number = tf.TensorSpec([None], tf.int32), tf.TensorSpec([])
        signature = [number, tf.TensorSpec([None], tower.items.key_dtype), *[whole] * 6]
        self._step = tf.function(self._take_step, signature, autograph=False)

    def _take_step(self, rate: tf.Tensor, keys: tf.Tensor, *batch: tf.Tensor) -> None:
        lengths, items, ages, sizes, counts, targets = batch
        shown = tf.RaggedTensor.from_row_lengths(tf.gather(keys, items), lengths, validate=False)
        wanted = tf.RaggedTensor.from_row_lengths(tf.gather(keys, targets), counts, validate=False)
        inputs = {"items": shown.values, "ages": ages, "sizes": tf.cast(sizes, tf.float32)}
        weights = tf.cast(counts, tf.float32) ** self._recipe.power
        self._optimizer.learning_rate.assign(_DENSE_RATE * rate)  # The table's rate follows.
        with tf.GradientTape() as tape:
            queries = self._tower(tf.nest.map_structure(shown.with_values, inputs), training=True)
            loss = tf.reduce_mean(self._tower.softmax(queries, wanted, weights, training=True))
        variables = self._tower.trainable_variables
        self._optimizer.apply(tape.gradient(loss, variables), variables)

    def train(
        self, log: Log, keys: tf.Tensor, share: float, rates: Any, is_new: np.ndarray | None = None
    ) -> None:
        """Takes this share of a whole training's steps, while the rate goes between two `rates`.

        New events come more often, and the old ones beside them keep it from forgetting.
        """
        visits, recipe = log.predictable_visits(), self._recipe
        epochs = np.clip(recipe.events // len(log), recipe.least_epochs, recipe.most_epochs)
        times = 0.5 ** (log.ages(log.visit_starts[visits]) / _HALF_LIFE) + recipe.oldest
        times *= share * epochs / times.mean()
        if is_new is not None:
            has_new = np.logical_or.reduceat(is_new, log.visit_starts[:-1])[visits]
            times[has_new] = np.maximum(times[has_new], max(epochs / 5, 1))
        drawn = self._drawn(visits, times)
        batches = np.array_split(
            drawn, -(-len(drawn) // min(_BATCH, len(visits) // _LEAST_STEPS + 1))
        )
        with _progress.bar("Training", " steps", len(batches), anywhere=True) as progress:
            for step, batch in enumerate(batches):
                rate = np.float32(np.interp(step, [0, len(batches)], rates))
                self._step(rate, keys, *self._batch(log, np.sort(batch)))
                progress.update()

    def _drawn(self, visits: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns each visit about so many times, in rounds that are each shuffled."""
        rounds, ends = max(1, round(times.mean())), np.cumsum(times)
        count = int(np.ceil(ends[-1] / rounds))
        spots = ((np.arange(count) + shift) / count for shift in self._random.random(rounds))
        drawn = (visits[ends.searchsorted(own * ends[-1])] for own in spots)
        return np.concatenate(list(map(self._random.permutation, drawn)))

    def _batch(self, log: Log, visits: np.ndarray) -> list[np.ndarray]:
        begins, ends = log.visit_starts[visits], log.visit_starts[visits + 1]
        firsts = log.owner_starts[log.owner_starts.searchsorted(begins, "right") - 1]
        firsts = np.maximum(firsts, begins - _history.LONGEST[log.kind])
        # How many of the visit's own items are shown. They stay targets: as negatives they would
        # push similar items apart.
        shown = np.full(len(visits), MOST_TARGETS if log.kind == "sets" else 0)
        if log.kind == "baskets":
            # It learns to start a basket, and to complete one with a past or without.
            task, some = self._random.random(len(visits)), self._random.geometric(0.25, len(visits))
            shown = np.minimum(some, ends - begins - 1) * ((task > 0.4) | (firsts == begins))
            firsts = np.where((task > 0.7) & (shown > 0), begins, firsts)
        rows, own, ranks = _ranges(begins, ends)
        if log.kind == "baskets" or ranks.max() >= MOST_TARGETS:
            own = own[np.argsort(rows + self._random.random(len(rows)))]
        is_target, is_shown = ranks < MOST_TARGETS, ranks < shown[rows]
        earlier_rows, earlier, _ = _ranges(firsts, begins)
        order = np.argsort(owners := np.concatenate([earlier_rows, rows[is_shown]]), kind="stable")
        owners, events = owners[order], np.concatenate([earlier, own[is_shown]])[order]
        ages = visits[owners] - log.visits[events] + (log.kind == "sets")
        groups = owners * (ages.max() + 1) + ages
        inputs = np.bincount(owners), log.items[events], ages, np.bincount(groups)[groups]
        targets = np.bincount(rows[is_target]), log.items[own[is_target]]
        return [part.astype(np.int32) for part in (*inputs, *targets)]


def _ranges(begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For all values of all ranges, returns the range's number, the value, and its place."""
    lengths = ends - begins
    rows = np.repeat(np.arange(len(lengths)), lengths)
    ranks = np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows]
    return rows, begins[rows] + ranks, ranks
