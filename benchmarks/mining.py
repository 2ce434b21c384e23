"""Where `hardest` pays: the held-out loss after equal steps, and the time of those steps."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import carls_ops as carls
from benchmarks import real_tables

BATCH = 1024
STEPS = 300
HELD_OUT = 2048
RECIPES: dict[str, dict[str, Any]] = {
    "256 samples": {"num_samples": 256},
    "4,096 samples": {"num_samples": 4096},
    "256, hardest 16": {"num_samples": 256, "hardest": 16},
    "256, hardest 16, recall 0.8": {"num_samples": 256, "hardest": 16, "hardest_recall": 0.8},
    "4,096, hardest 16, recall 0.8": {"num_samples": 4096, "hardest": 16, "hardest_recall": 0.8},
}
# How many of the source's identifiers each table is trained on, and how often it has seen them.
TEXTS = {"small": (1_000_000, 2), "large": (None, 0.3)}


class Model:
    """Predicts each identifier from the four around it. A tenth of the places is held out."""

    def __init__(self, text: np.ndarray) -> None:
        self.text = text.astype(np.int64)
        self.contexts, self.targets = (carls.Table(64, key_dtype="int64", seed=n) for n in (0, 1))

    def batch(self, random: np.random.Generator, size: int, training: bool) -> Any:
        places = 10 * random.integers(1, len(self.text) // 10 - 1, size)
        places += training * random.integers(1, 10, size)
        return self.text[places[:, None] + real_tables.AROUND], self.text[places]

    def train(self, steps: int, seed: int, **recipe: Any) -> float:
        """Returns the milliseconds of a step."""

        @tf.function
        def step(around: tf.Tensor, middle: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                query = self.contexts.lookup(around, combiner="mean")
                loss = self.targets.sampled_softmax_loss(middle, query, **recipe)
            tape.gradient(loss, self.targets.trainable_variables)

        random = np.random.default_rng(seed)
        step(*self.batch(random, BATCH, True))
        start = time.perf_counter()
        for _ in range(steps):
            step(*self.batch(random, BATCH, True))
        return 1000 * (time.perf_counter() - start) / steps

    def figures(self) -> dict[str, float]:
        around, middle = self.batch(np.random.default_rng(0), HELD_OUT, False)
        queries = self.contexts.lookup(around, False, combiner="mean")
        return {
            "loss": float(self.targets.softmax_loss(middle, queries)),
            "mrr_at_10": carls.evaluate(self.targets, queries, middle, k=10)["mrr_at_10"],
        }


def run(source: Path, cache: Path, only: str) -> dict[str, Any]:
    """Each recipe goes on from one table, which was trained with the first."""
    text, results = real_tables.read_identifiers(source, cache / "identifiers.npy"), {}
    for size, (length, passes) in TEXTS.items():
        if only not in size:
            continue
        model = Model(text[:length])
        model.train(int(passes * len(model.text)) // BATCH, 0, **RECIPES["256 samples"])
        saved = {table: table.snapshot() for table in (model.contexts, model.targets)}
        print(f"{len(model.targets):,} rows, at first {model.figures()}", flush=True)
        for name, recipe in RECIPES.items():
            for table, snapshot in saved.items():
                table.restore(snapshot)
            if "hardest_recall" in recipe:
                model.targets.build_index()
            found = results[f"{size}: {name}"] = {
                "ms": model.train(STEPS, 1, **recipe),
                **model.figures(),
            }
            print(
                f"{name:40}" + "".join(f"{key:>12} {value:8.3f}" for key, value in found.items()),
                flush=True,
            )
    return results
