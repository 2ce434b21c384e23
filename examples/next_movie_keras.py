"""Next-movie recommendation in Keras: fit, evaluate, save, reload, export and serve."""

import argparse
import tempfile
from pathlib import Path

import keras
import movie_data
import tensorflow as tf

import carls_ops as carls

DIM = 64
BATCH = 256
NUM_SAMPLES = 256
K = 20


def make_trainer() -> keras.Model:
    inputs = {
        "history": keras.Input([None], dtype="string", name="history"),
        "label": keras.Input([], dtype="string", name="label"),
        "seen": keras.Input([None], dtype="string", ragged=True, name="seen", optional=True),
    }
    embed = carls.layers.DynamicEmbedding(carls.Table(DIM), combiner="mean", name="watched")
    loss = carls.layers.SampledSoftmax(carls.Table(DIM), NUM_SAMPLES, recall_at=[K], name="movies")
    trainer = keras.Model(
        inputs, loss(embed(inputs["history"]), inputs["label"], exclude=inputs["seen"])
    )
    trainer.compile(optimizer="sgd")  # The tables bring their own optimizer.
    return trainer


def make_recommender(trainer: keras.Model, k: int) -> keras.Model:
    history = keras.Input([None], dtype="string", name="history")
    query = trainer.get_layer("watched")(history)
    keys, scores = carls.layers.TopK(trainer.get_layer("movies").table, k)(query, exclude=history)
    return keras.Model(history, {"keys": keys, "scores": scores})


def batches(examples: movie_data.Examples, seen: tf.RaggedTensor | None = None) -> tf.data.Dataset:
    """Returns the examples in a new order on each pass. `seen` matters only to the recall."""

    def gather(at: tf.Tensor) -> dict[str, tf.Tensor | None]:
        return {
            "history": tf.gather(examples.history, at),
            "label": tf.gather(examples.label, at),
            "seen": None if seen is None else tf.gather(seen, at),
        }

    places = tf.data.Dataset.range(len(examples.label)).shuffle(len(examples.label)).batch(BATCH)
    return places.map(gather).prefetch(2)


def read_titles(path: Path) -> dict[bytes, str]:
    movies = movie_data.read_movies(path) if path.exists() else {}
    return {movie.encode(): title for movie, (title, _) in movies.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings_file", type=Path, help="titles come from movies.dat beside it")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", type=Path, help="keep the saved and exported models here")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    try:
        task = movie_data.make_task(movie_data.read_sequences(args.ratings_file))
        titles = read_titles(args.ratings_file.with_name("movies.dat"))
    except (OSError, ValueError) as error:
        parser.error(str(error))

    trainer = make_trainer()
    trainer.fit(batches(task.train), epochs=args.epochs, verbose=2, shuffle=False)
    with tempfile.TemporaryDirectory() as scratch:
        output = args.output or Path(scratch)
        output.mkdir(parents=True, exist_ok=True)
        carls.save_model(trainer, output / "trainer.keras")
        reloaded = keras.models.load_model(output / "trainer.keras")
        for label, model in ((f"recall@{K}", trainer), (f"recall@{K} after reloading", reloaded)):
            scores = model.evaluate(batches(task.test, task.seen), verbose=0, return_dict=True)
            print(f"{label}: {scores[f'recall_at_{K}']:.3f}")
        carls.export(make_recommender(reloaded, 5), output / "served")
        served = tf.saved_model.load(str(output / "served"))  # This needs TensorFlow alone.

    histories = task.test.history[:3]
    for history, best in zip(
        histories.numpy(), served.serve(histories)["keys"].numpy(), strict=True
    ):
        watched, recommended = (
            [titles.get(key, key.decode()) for key in keys if key] for keys in (history, best)
        )
        print(f"\nAfter {'; '.join(watched[-3:])}:")
        print("\n".join(f"  {title}" for title in recommended))


if __name__ == "__main__":
    main()
