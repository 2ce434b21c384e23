"""A ranking model with many features: will this user rate this movie highly?"""

import argparse
import collections
import re
from pathlib import Path

import keras
import movie_data
import tensorflow as tf
from stock_features import StockFeatures

import carls_ops as carls

DIM = 16
BATCH = 256
HISTORY = 20
HIGH_RATING = 8
RATE = 0.05
ACCUMULATOR = 1e-4
Columns = dict[str, tf.Tensor]


def make_features(dtype: str) -> dict[str, carls.Feature]:
    def table() -> carls.Table:
        return carls.Table(DIM, dtype=dtype, optimizer=carls.optimizers.adagrad(RATE, ACCUMULATOR))

    users, movies, words, others = table(), table(), table(), table()
    return {
        "user": carls.Feature(users),
        "movie": carls.Feature(movies),
        "history": carls.Feature(movies, combiner="mean", weights="stars"),
        "title": carls.Feature(words, combiner="sqrtn"),
        "genres": carls.Feature(others, prefix="genre", combiner="mean"),
        "year": carls.Feature(others, prefix="year"),
        "hour": carls.Feature(others, prefix="hour"),
        "last_rating": carls.Feature(others, prefix="last_rating"),
        "taste": carls.Feature(users, cross=["user", "genres"], combiner="mean"),
    }


def read_examples(ratings: Path) -> tuple[Columns, tf.Tensor]:
    """Returns the inputs and the label of each rating, oldest first."""
    movies = movie_data.read_movies(ratings.with_name("movies.dat"))
    earlier: dict[str, list[tuple[str, int]]] = collections.defaultdict(list)
    columns, labels = collections.defaultdict(list), []
    for seconds, user, movie, rating in sorted(movie_data.read_ratings(ratings)):
        title, genres = movies.get(movie, ("", ""))
        history = earlier[user][-HISTORY:]
        example = {
            "user": user,
            "movie": movie,
            "history": [seen for seen, _ in history],
            "stars": [float(stars) for _, stars in history],
            "title": re.findall(r"[^\W\d]+", title.lower()),
            "genres": genres.split("|"),
            "year": "".join(re.findall(r"\((\d{4})\)$", title)),
            "hour": seconds // 3600 % 24,
            "last_rating": history[-1][1] if history else -1,
        }
        for name, value in example.items():
            columns[name].append(value)
        labels.append(float(rating >= HIGH_RATING))
        earlier[user].append((movie, rating))
    if len(labels) < 2:
        raise ValueError(
            f"{ratings} has {len(labels)} ratings, but needs some to train and to test"
        )
    return {name: as_tensor(name, values) for name, values in columns.items()}, tf.constant(labels)


def as_tensor(name: str, values: list) -> tf.Tensor:
    if not isinstance(values[0], list):
        return tf.constant(values, tf.int64 if isinstance(values[0], int) else tf.string)
    flat = tf.constant(
        [item for own in values for item in own], tf.float32 if name == "stars" else tf.string
    )
    return tf.RaggedTensor.from_row_lengths(flat, [len(own) for own in values]).to_tensor()


def make_model(embed: keras.Layer, columns: Columns) -> keras.Model:
    inputs = {
        name: keras.Input(column.shape[1:], dtype=column.dtype.name, name=name)
        for name, column in columns.items()
    }
    hidden = keras.layers.Dense(64, "relu")(embed(inputs))
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))
    optimizer = keras.optimizers.Adagrad(RATE, ACCUMULATOR, epsilon=1e-18)
    model.compile(optimizer, "binary_crossentropy", metrics=[keras.metrics.AUC(1000, name="auc")])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ratings_file", type=Path, help="MovieTweetings', with movies.dat beside it"
    )
    parser.add_argument(
        "--rows",
        nargs="+",
        default=["float32"],
        choices=["float32", "float16", "bfloat16", "stock"],
        help="a model for each; stock is Keras's layers with exact vocabularies",
    )
    parser.add_argument("--archive", help="where to publish the endpoint `rank`")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tf.get_logger().setLevel("ERROR")  # Each model is traced, which it would warn of.
    try:
        columns, labels = read_examples(args.ratings_file)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    cut = len(labels) * 4 // 5
    print(f"One pass over the first {cut:,} ratings, tested on the last {len(labels) - cut:,}.")
    train, test = (
        ({name: column[part] for name, column in columns.items()}, labels[part])
        for part in (slice(cut), slice(cut, None))
    )
    for rows in args.rows:
        keras.utils.set_random_seed(args.seed)
        if rows == "stock":
            embed = StockFeatures(make_features("float32"), train[0])
        else:
            embed = carls.layers.FeatureEmbedding(make_features(rows), concatenate=True)
        model = make_model(embed, columns)
        model.fit(batches(*train, BATCH), verbose=0, shuffle=False)
        scores = model.evaluate(batches(*test, 16 * BATCH), verbose=0, return_dict=True)
        print(f"AUC on {rows} rows: {scores['auc']:.4f}")
        if args.archive and rows != "stock":
            carls.Archive(args.archive).save(model, endpoints={"rank": model}, replace=True)


def batches(columns: Columns, labels: tf.Tensor, size: int) -> tf.data.Dataset:
    def gather(at: tf.Tensor) -> tuple[Columns, tf.Tensor]:
        return tf.nest.map_structure(lambda column: tf.gather(column, at), (columns, labels))

    return (
        tf.data.Dataset.range(len(labels)).shuffle(len(labels)).batch(size).map(gather).prefetch(2)
    )


if __name__ == "__main__":
    main()
