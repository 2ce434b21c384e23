"""Next-movie recommendation with an item tower, which can also score movies that nobody has seen.

A movie's vector is made from its id, year and genres. It trains against the batch's other labels
and against sampled negatives, and is served from a table of the tower's outputs.
"""

import argparse
import re
from pathlib import Path

import keras
import movie_data
import numpy as np
import tensorflow as tf

import carls_ops as carls

DIM = 64
BATCH = 256
NEGATIVES = 256
K = 20
# How often the tower must do without the id, as it must for a new movie.
ID_DROPOUT = 0.2
# A batch's labels follow the counts. Sampled negatives give rare movies their turn.
AS_LABELS = carls.samplers.frequency(power=1)
AS_NEGATIVES = carls.samplers.uniform()


class ItemTower:
    def __init__(self, movies: dict[str, tuple[str, str]]) -> None:
        self.ids = carls.Table(DIM, name="ids")
        self.tags = carls.Table(DIM, name="tags")
        tags = [
            "|".join([*re.findall(r"\((\d{4})\)$", title), genres])
            for title, genres in movies.values()
        ]
        self.tags_of = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(list(movies), tags), ""
        )

    def __call__(self, movies: tf.Tensor, training: bool, count: bool = True) -> tf.Tensor:
        own = self.ids.lookup(movies, training, count=count)
        if training:
            own *= tf.cast(tf.random.uniform([tf.size(movies), 1]) >= ID_DROPOUT, tf.float32)
        tags = self.tags.lookup(tf.strings.split(self.tags_of[movies], "|"), training)
        return own + tf.reduce_mean(tags, 1)


class TwoTowers:
    def __init__(self, movies: dict[str, tuple[str, str]]) -> None:
        self.watched = carls.layers.DynamicEmbedding(carls.Table(DIM), combiner="mean")
        self.items = ItemTower(movies)

    @tf.function(reduce_retracing=True)
    def train_step(self, history: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        ids, size = self.items.ids, tf.size(label)
        negatives = ids.sample_negatives(NEGATIVES, sampler=AS_NEGATIVES).keys
        candidates = tf.concat([label, negatives], 0)
        # A movie can come from either source, so its expected counts add up.
        log_counts = tf.experimental.numpy.logaddexp(
            ids.log_expected_counts(candidates, size, sampler=AS_LABELS),
            ids.log_expected_counts(candidates, NEGATIVES, sampler=AS_NEGATIVES),
        )
        # Padding, and other copies of an example's label, are no negatives.
        own = tf.eye(size, size + NEGATIVES, dtype=tf.bool)
        copies = candidates == label[:, None]
        void = ~own & (copies | (candidates == ""))
        # The label's own slot stands for those copies, or popular movies would learn too much.
        log_copies = tf.math.log(tf.math.count_nonzero(copies, 1, keepdims=True, dtype=tf.float32))
        corrections = log_counts - tf.where(own, log_copies, 0.0)
        with tf.GradientTape() as tape:
            vectors = [self.items(label, True), self.items(negatives, True, count=False)]
            query = self.watched(history, training=True)
            scores = tf.matmul(query, tf.concat(vectors, 0), transpose_b=True)
            logits = tf.where(void, -1e30, scores - corrections)
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(size), logits)
            )
        tape.gradient(loss, ids.trainable_variables)  # Trains all three tables.
        return loss

    def index(self, movies: tf.Tensor) -> carls.Table:
        """Returns a table to search. A new movie needs one more `assign`, and no training."""
        table = carls.Table(DIM, name="index")
        table.assign(movies, self.items(movies, False))
        return table


def report(model: TwoTowers, task: movie_data.Task, movies: tf.Tensor) -> None:
    index, queries = model.index(movies), model.watched(task.test.history, training=False)
    best = index.top_k(queries, K, exclude=task.seen).keys
    print(f"recall@{K}: {movie_data.recall(task, best):.3f}")

    new_movies = movies[~model.items.ids.contains(movies)]
    new = ~model.items.ids.contains(task.test.label)
    print(f"{len(new_movies):,} movies were never trained on; {np.sum(new):,} test events have one")
    if np.any(new):
        best_new = index.top_k(queries, K, allow=new_movies).keys
        for among, keys in (("all movies", best), ("new movies", best_new)):
            hits = tf.reduce_any(keys == task.test.label[:, None], 1)[new]
            print(f"their recall@{K} among {among}: {np.mean(hits):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings_file", type=Path, help="features come from movies.dat beside it")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--validation", action="store_true", help="leave the test events out, to choose settings"
    )
    args = parser.parse_args()
    keras.utils.set_random_seed(args.seed)
    try:
        task = movie_data.make_task(movie_data.read_sequences(args.ratings_file), args.validation)
        movies = movie_data.read_movies(args.ratings_file.with_name("movies.dat"))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not movies:
        parser.error(f"{args.ratings_file.with_name('movies.dat')} lists no movie")

    model = TwoTowers(movies)
    for epoch in range(1, args.epochs + 1):
        losses = [model.train_step(*batch) for batch in movie_data.shuffled(task.train, BATCH)]
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}")
    report(model, task, tf.constant(list(movies)))


if __name__ == "__main__":
    main()
