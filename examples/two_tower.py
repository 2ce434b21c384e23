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

    def __call__(self, movies: tf.Tensor, own: tf.Tensor, training: bool = True) -> tf.Tensor:
        """`own` is each movie's row of `ids`."""
        if training:
            own *= tf.cast(tf.random.uniform([tf.size(movies), 1]) >= ID_DROPOUT, tf.float32)
        tags = self.tags.lookup(tf.strings.split(self.tags_of[movies], "|"), training)
        return own + tf.reduce_mean(tags, 1)


class TwoTowers:
    def __init__(self, movies: dict[str, tuple[str, str]]) -> None:
        self.watched = carls.layers.DynamicEmbedding(
            carls.Table(DIM, name="watched"), combiner="mean"
        )
        self.items = ItemTower(movies)

    @tf.function(reduce_retracing=True)
    def train_step(self, history: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        ids = self.items.ids
        with tf.GradientTape() as tape:
            query = self.watched(history, training=True)
            loss = carls.in_batch_softmax_loss(
                ids, label, query, tower=self.items, num_sampled=NEGATIVES
            )
        tape.gradient(loss, ids.trainable_variables)  # Trains all three tables.
        return loss

    def index(self, movies: tf.Tensor) -> carls.Table:
        """Returns a table to search. A new movie needs one more `assign`, and no training."""
        table = carls.Table(DIM, name="index")
        table.assign(movies, self.items(movies, self.items.ids.lookup(movies, False), False))
        return table

    def endpoint(self, index: carls.Table) -> keras.Model:
        """Returns what a server runs: from a user's movies to the best others."""
        history = keras.Input([None], dtype="string", name="history")
        best = carls.layers.TopK(index, K)(self.watched(history), exclude=history)
        return keras.Model(history, best)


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
    parser.add_argument("--archive", help="where to publish the endpoint `recommend`")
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
    if args.archive:
        index = model.index(tf.constant(list(movies)))
        endpoints = {"recommend": model.endpoint(index)}
        carls.Archive(args.archive).save(index, endpoints=endpoints, replace=True)


if __name__ == "__main__":
    main()
