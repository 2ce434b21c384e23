"""A small causal transformer that predicts each next movie, with one table for input and output."""

import argparse
from pathlib import Path

import keras
import movie_data
import tensorflow as tf

import carls_ops as carls

DIM = 64
LENGTH = movie_data.HISTORY
BATCH = 64
NUM_SAMPLES = 256
K = 20


class Encoder(keras.layers.Layer):
    """One block of causal attention. Padding is at the end, so no real position attends to it."""

    def __init__(self) -> None:
        super().__init__()
        self.supports_masking = True
        self.positions = self.add_weight((LENGTH, DIM), "zeros", name="positions")
        self.attention = keras.layers.MultiHeadAttention(2, DIM // 2)
        self.expand = keras.layers.Dense(2 * DIM, "gelu")
        self.project = keras.layers.Dense(DIM)
        self.norms = [keras.layers.LayerNormalization() for _ in range(2)]
        self.dropout = keras.layers.Dropout(0.5)

    def call(self, rows: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        x = self.dropout(rows + self.positions, training=training)
        normed = self.norms[0](x)
        x += self.attention(normed, normed, use_causal_mask=True)
        return x + self.project(self.expand(self.norms[1](x)))


class LastState(keras.layers.Layer):
    """Takes the state at each example's last movie."""

    def call(self, states: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        last = tf.maximum(tf.math.count_nonzero(mask, 1) - 1, 0)
        return tf.gather(states, last, batch_dims=1)

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return shape[0], shape[-1]

    def compute_mask(self, states: tf.Tensor, mask: tf.Tensor) -> None:
        return None


def make_models(table: carls.Table) -> tuple[keras.Model, keras.Model]:
    """Returns one to train, and one that recommends what is not among the `seen` movies."""
    movies = keras.Input([LENGTH], dtype="string", name="movies")
    labels = keras.Input([LENGTH], dtype="string", name="labels")
    seen = keras.Input([None], dtype="string", name="seen")
    states = Encoder()(carls.layers.DynamicEmbedding(table)(movies))
    # A loss at every position that has a label.
    loss = carls.layers.SampledSoftmax(table, NUM_SAMPLES, similarity="cosine", temperature=0.1)
    trainer = keras.Model({"movies": movies, "labels": labels}, loss(states, labels))
    trainer.compile(optimizer="adam")
    best = carls.layers.TopK(table, K, similarity="cosine")(LastState()(states), exclude=seen)
    return trainer, keras.Model({"movies": movies, "seen": seen}, best)


def windows(sequences: list[list[str]]) -> tf.data.Dataset:
    """Cuts the training events into runs, in which each movie's label is the one after it."""
    runs = []
    for own in sequences:
        train = own[:-1] if len(own) >= movie_data.LEAST_EVENTS else own
        runs += [train[start : start + LENGTH + 1] for start in range(0, len(train) - 1, LENGTH)]
    padded = tf.constant([run + [""] * (LENGTH + 1 - len(run)) for run in runs])
    examples = {"movies": padded[:, :-1], "labels": padded[:, 1:]}
    return tf.data.Dataset.from_tensor_slices(examples).shuffle(len(runs)).batch(BATCH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings_file", type=Path, help="lines of user::movie::rating::time")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--archive", help="where to publish the endpoint `recommend`")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    try:
        sequences = movie_data.read_sequences(args.ratings_file)
        task = movie_data.make_task(sequences)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    table = carls.Table(DIM, name="movies")
    trainer, endpoint = make_models(table)
    trainer.fit(windows(sequences), epochs=args.epochs, verbose=2, shuffle=False)

    if args.archive:
        carls.Archive(args.archive).save(trainer, endpoints={"recommend": endpoint}, replace=True)

    best, _ = endpoint({"movies": task.test.history, "seen": task.seen}, training=False)
    baseline = movie_data.recall(task, movie_data.most_popular(task, K))
    print(f"recall@{K} of the most popular movies: {baseline:.3f}")
    print(f"recall@{K}: {movie_data.recall(task, best):.3f}")


if __name__ == "__main__":
    main()
