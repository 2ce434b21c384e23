"""Predicts each user's next item, under the protocol of the SASRec paper with all items ranked.

A user's last item is the test, and the one before it the validation. Neither is trained on. The
query is a sum of the earlier items, with a learned weight for each age, through one hidden layer.
The Amazon Beauty file is in github.com/RUCAIBox/CIKM2020-S3Rec.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import fitting
import item_lists
import keras
import numpy as np
import tensorflow as tf

import carls_ops as carls

DIM = 64
HIDDEN = 256
HISTORY = 50
K = 10
EPOCHS = 20
# Larger data takes fewer epochs, to see about this many examples.
MOST_EXAMPLES = 6_000_000
NUM_SAMPLES = 4096
SAMPLER = carls.samplers.frequency(0.5)
TEMPERATURE = 0.1
TABLE_RATE = 0.1
DENSE_RATE = 0.003
# Under a cosine, rows that grow turn ever more slowly. The decay keeps them short.
WEIGHT_DECAY = 0.12


class Encoder(keras.layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        fading = keras.initializers.Constant(-0.7 * np.log1p(np.arange(HISTORY)))
        self.log_weights = self.add_weight([HISTORY], fading, name="log_weights")
        self.expand = keras.layers.Dense(HIDDEN, "relu")
        self.project = keras.layers.Dense(DIM, kernel_initializer="zeros", use_bias=False)

    def call(
        self, rows: tf.Tensor, ages: tf.Tensor, owners: tf.Tensor, training: bool
    ) -> tf.Tensor:
        """Takes the rows of all histories in one list, so it spends nothing on padding."""
        rows = tf.nn.dropout(tf.math.l2_normalize(rows, 1), 0.1 * training)
        weights = tf.gather(tf.exp(self.log_weights), ages)[:, None]
        summed = DIM**0.5 * tf.math.l2_normalize(tf.math.segment_sum(rows * weights, owners), 1)
        return summed + self.project(tf.nn.dropout(self.expand(summed), 0.5 * training))


class NextItem(tf.Module):
    def __init__(self, sequences: list[list[str]]) -> None:
        self.items = carls.Table(
            DIM,
            name="items",
            optimizer=carls.optimizers.adagrad(TABLE_RATE, weight_decay=WEIGHT_DECAY),
            initializer=carls.initializers.normal(stddev=0.1),
        )
        self.encoder, self.optimizer = Encoder(), keras.optimizers.Adam(DENSE_RATE)
        self.events = item_lists.ragged(sequences)
        # For each event, the place of its user's first.
        self.firsts = tf.gather(self.events.row_starts(), self.events.value_rowids())
        ends = tf.boolean_mask(self.events.row_limits(), self.events.row_lengths() >= 3)
        self.validation, self.test = ends - 2, ends - 1
        held_out = np.concatenate([self.validation, self.test])
        self.train = tf.constant(
            np.setdiff1d(np.arange(len(self.firsts)), [*held_out, *self.firsts.numpy()])
        )
        if len(self.test) == 0 or len(self.train) == 0:
            raise ValueError("too few items: a user needs four, for training, validation and test")

    def query(self, places: tf.Tensor, training: bool) -> tf.Tensor:
        """For the event at each place, from those before it."""
        ages = tf.ragged.range(tf.minimum(places - tf.gather(self.firsts, places), HISTORY))
        owners = ages.value_rowids()
        keys = tf.gather(self.events.values, tf.gather(places, owners) - 1 - ages.values)
        rows = self.items.lookup(keys, training, count=False)
        return self.encoder(rows, ages.values, owners, training=training)

    def loss(self, examples: tf.Tensor) -> tf.Tensor:
        places = tf.gather(self.train, examples)
        return self.items.sampled_softmax_loss(
            tf.gather(self.events.values, places),
            self.query(places, True),
            NUM_SAMPLES,
            sampler=SAMPLER,
            similarity="cosine",
            temperature=TEMPERATURE,
        )

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64), tf.TensorSpec([])])
    def train_step(self, examples: tf.Tensor, rate: tf.Tensor) -> None:
        self.items.set_learning_rate(TABLE_RATE * rate)
        self.optimizer.learning_rate.assign(DENSE_RATE * rate)
        with tf.GradientTape() as tape:
            loss = self.loss(examples)
        weights = self.encoder.trainable_variables
        gradients, _ = tape.gradient(loss, [weights, self.items.trainable_variables])
        self.optimizer.apply(gradients, weights)

    def index(self) -> carls.Table:
        return self.items

    def evaluate(self, places: tf.Tensor, repeats: bool) -> dict[str, float]:
        """With `repeats`, a user's earlier items are ranked too."""
        parts = tf.data.Dataset.from_tensor_slices(places).batch(fitting.BATCH)
        seen = tf.gather(
            self.events.values, tf.ragged.range(tf.gather(self.firsts, places), places)
        )
        return carls.evaluate(
            self.index(),
            tf.concat([self.query(part, False) for part in parts], 0),
            tf.gather(self.events.values, places),
            k=K,
            exclude=None if repeats else seen,
            similarity="cosine",
        )


def run(
    sequences: Iterable[list[str]], epochs: int | None = None, kind: type[NextItem] = NextItem
) -> dict[str, float]:
    """Returns the test figures, and the seconds that training took."""
    model = kind(list(sequences))
    examples = len(model.train)

    def validate() -> tuple[float, bool]:
        return max(
            (model.evaluate(model.validation, repeats)[f"ndcg_at_{K}"], repeats)
            for repeats in (False, True)
        )

    epochs = epochs or min(EPOCHS, MOST_EXAMPLES // examples + 1)
    seconds = fitting.fit(model, examples, epochs, lambda: validate()[0])
    return {**model.evaluate(model.test, validate()[1]), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sequences", type=Path, help="lines of `user item item ...`, oldest first, plain or gzipped"
    )
    parser.add_argument("--epochs", type=fitting.positive)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    keras.utils.set_random_seed(args.seed)
    try:
        figures = run(item_lists.read(args.sequences).values(), args.epochs)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    fitting.report(figures, K)


if __name__ == "__main__":
    main()
