"""Recommends a user's next movie from the ten before it. No movie is known ahead."""

import argparse
from collections.abc import Callable
from pathlib import Path

import keras
import movie_data
import numpy as np
import tensorflow as tf

import carls_ops as carls

DIM = 64
BATCH = 256
NUM_SAMPLES = 256
K = 20
EPOCHS = 3
# Each movie of a history weighs this much beside the next.
FADING = 0.8
# A row that every query has. It learns what is popular, for users with little history.
EVERYONE = "everyone"


class NextMovie:
    """Two tables and no other weights."""

    def __init__(self, loss: str, optimizer: str, dtype: str = "float32") -> None:
        rule = getattr(carls.optimizers, optimizer)()
        self.watched = carls.Table(DIM, name="watched", dtype=dtype, optimizer=rule)
        self.movies = carls.Table(DIM, name="movies", dtype=dtype, optimizer=rule)
        self.loss: Callable[..., tf.Tensor] = getattr(self.movies, f"sampled_{loss}_loss")

    def query(self, history: tf.Tensor, training: bool) -> tf.Tensor:
        lengths = tf.math.count_nonzero(history != "", 1, keepdims=True, dtype=tf.float32)
        weights = FADING ** (lengths - tf.range(float(movie_data.HISTORY)))
        own = self.watched.lookup(history, training, combiner="mean", weights=weights)
        return own + self.watched.lookup([EVERYONE], training)

    @tf.function(reduce_retracing=True)
    def train_step(self, history: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = self.loss(label, self.query(history, True), NUM_SAMPLES)
        tape.gradient(loss, self.movies.trainable_variables)  # Trains both tables.
        return loss

    def train_epoch(self, examples: movie_data.Examples) -> float:
        batches = movie_data.shuffled(examples, BATCH)
        return float(np.mean([self.train_step(*batch) for batch in batches]))

    def recall(self, task: movie_data.Task) -> float:
        best = self.movies.top_k(self.query(task.test.history, False), K, exclude=task.seen)
        return movie_data.recall(task, best.keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings_file", type=Path, help="lines of user::movie::rating::time")
    parser.add_argument("--loss", choices=["softmax", "sigmoid"], default="softmax")
    parser.add_argument("--optimizer", choices=carls.optimizers.__all__, default="adagrad")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--validation", action="store_true", help="leave the test events out, to choose settings"
    )
    args = parser.parse_args()
    keras.utils.set_random_seed(args.seed)
    try:
        task = movie_data.make_task(movie_data.read_sequences(args.ratings_file), args.validation)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print(f"{len(task.train.label):,} events to train on, {len(task.test.label):,} held out")
    model = NextMovie(args.loss, args.optimizer, args.dtype)
    for epoch in range(1, args.epochs + 1):
        print(
            f"epoch {epoch}: loss {model.train_epoch(task.train):.4f}, {len(model.movies):,} movies"
        )
    baseline = movie_data.recall(task, movie_data.most_popular(task, K))
    print(f"recall@{K} of the most popular movies: {baseline:.3f}")
    print(f"recall@{K}: {model.recall(task):.3f}")


if __name__ == "__main__":
    main()
