"""Tables whose rows were learned, and queries for them. Gaussian rows say nothing of an index."""

import dataclasses
import re
import tarfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import carls_ops as carls

QUERIES = 1000
BATCH = 4096
# The examples that each table of identifiers is trained on, and its temperature.
RECIPES = {"dot": (40_000_000, 1.0), "cosine": (20_000_000, 0.05)}
AROUND = np.array([-2, -1, 1, 2])


@dataclasses.dataclass(frozen=True)
class Subject:
    """`table` has the keys of `harness.keys_of`."""

    table: carls.Table
    queries: np.ndarray
    k: int
    similarity: str


def identifiers(similarity: str, source: Path, cache: Path, queries: int = QUERIES) -> Subject:
    """Predicts each identifier of the C files in a tar archive from the four around it."""
    text = read_identifiers(source, cache / "identifiers.npy")
    examples, temperature = RECIPES[similarity]
    paths = [cache / f"{similarity}-{role}.carls" for role in ("contexts", "targets")]
    is_trained = all(path.exists() for path in paths)
    contexts, targets = (
        carls.Table.load(path) if is_trained else carls.Table(64, seed=seed)
        for seed, path in enumerate(paths)
    )

    def query(around: tf.Tensor, training: bool) -> tf.Tensor:
        return tf.reduce_mean(contexts.lookup(_keys(around), training), 1)

    @tf.function
    def train(around: tf.Tensor, middle: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = targets.sampled_softmax_loss(
                _keys(middle),
                query(around, True),
                256,
                similarity=similarity,
                temperature=temperature,
            )
        tape.gradient(loss, targets.trainable_variables)

    # A tenth of the places is held out for the queries.
    random = np.random.default_rng(int(targets.step))

    def step() -> None:
        places = 10 * random.integers(1, len(text) // 10 - 1, BATCH) + random.integers(1, 10, BATCH)
        train(text[places[:, None] + AROUND], text[places])

    if not is_trained:
        for _ in range(examples // BATCH):
            step()
        contexts.save(paths[0])
        targets.save(paths[1])
    places = 10 * np.random.default_rng(0).integers(1, len(text) // 10 - 1, queries)
    held_out = query(text[places[:, None] + AROUND], False).numpy()
    return Subject(targets, held_out, 100, similarity)


def _keys(numbers: tf.Tensor) -> tf.Tensor:
    return tf.strings.join(["item:", tf.strings.as_string(numbers)])


def read_identifiers(source: Path, cached: Path) -> np.ndarray:
    """Returns them in order, each as its number."""
    if not cached.exists():
        numbers: dict[bytes, int] = {}
        files = []
        with tarfile.open(source, "r|*") as archive:
            for member in archive:
                if member.isfile() and member.name.endswith((".c", ".h")):
                    words = re.findall(rb"[A-Za-z_]\w*", archive.extractfile(member).read())
                    own = [numbers.setdefault(word, len(numbers)) for word in words]
                    files.append(np.array(own, np.int32))
        np.save(cached, np.concatenate(files))
    return np.load(cached)
