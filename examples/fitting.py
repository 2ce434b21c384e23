"""The training loop of the examples that reproduce papers."""

import tempfile
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

BATCH = 1024
# Small data takes smaller batches, to have this many steps in an epoch.
LEAST_STEPS = 24
CHECKS = 10


def fit(model: tf.Module, examples: int, epochs: int, validate: Callable[[], float]) -> float:
    """Calls `model.train_step(places, rate)` as the rate falls from 1 to 0.

    The model ends in the state that `validate` rated best. Returns the seconds spent in steps.
    """
    batches = max(examples // BATCH, min(examples, LEAST_STEPS))
    checks = np.linspace(epochs, 0, CHECKS, endpoint=False).round()
    checkpoint, best, seconds = tf.train.Checkpoint(model), -1.0, 0.0
    with tempfile.TemporaryDirectory() as folder:
        for epoch in range(1, epochs + 1):
            start = time.perf_counter()
            for step, places in enumerate(np.array_split(np.random.permutation(examples), batches)):
                model.train_step(places, np.float32(1 - (epoch - 1 + step / batches) / epochs))
            seconds += time.perf_counter() - start
            if epoch not in checks:
                continue
            figure = validate()
            print(f"epoch {epoch} of {epochs}: validation NDCG {figure:.4f}", flush=True)
            if figure >= best:
                best = figure
                checkpoint.write(f"{folder}/best")
            # While the rate is high, a fall may be noise. After that it is overfitting.
            elif 2 * epoch > epochs and figure < 0.9 * best:
                break
        checkpoint.read(f"{folder}/best")
    return seconds


def positive(text: str) -> int:
    """Reads a command line's number of epochs."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def report(figures: dict[str, float], k: int) -> None:
    print(f"trained in {figures['seconds']:.0f} s")
    for title, by in (("the most popular items: ", "popular_"), ("", "")):
        recall, ndcg = (figures[f"{by}{name}_at_{k}"] for name in ("recall", "ndcg"))
        print(f"{title}recall@{k} {recall:.4f} ndcg@{k} {ndcg:.4f}")
