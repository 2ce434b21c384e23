"""Predicts the next token of Python source, with a vocabulary that is found while training.

The text is the standard library of the Python that runs this script.
"""

import argparse
import collections
import re
import sysconfig
import zlib
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import carls_ops as carls

CONTEXT = 4
DIM = 64
BATCH = 1024
NUM_SAMPLES = 512
TOKEN = re.compile(r"\w+|[-+*/=!<>]=|->|\*\*|\n|[^\w\s]")
SKIPPED = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "pydoc_data",
}


def tokenize(text: str) -> list[str]:
    return TOKEN.findall(text)


def read_library(root: Path, most_files: int | None = None) -> tuple[list[str], list[str]]:
    """Returns the tokens of nine files in ten for training, and those of the others."""
    names = sorted(path.relative_to(root) for path in root.rglob("*.py"))
    train: list[str] = []
    held_out: list[str] = []
    for name in [name for name in names if SKIPPED.isdisjoint(name.parts)][:most_files]:
        tokens = held_out if zlib.crc32(name.as_posix().encode()) % 10 == 0 else train
        # Padding keeps one file out of the next one's context.
        tokens += [""] * CONTEXT + tokenize((root / name).read_text("utf-8", errors="replace"))
    return train, held_out


def examples(tokens: list[str], most: int | None = None) -> tf.data.Dataset:
    """Returns batches of contexts and next tokens, in a random order."""
    text = tf.constant(tokens)
    places = np.random.permutation([place for place, token in enumerate(tokens) if token])[:most]
    return (
        tf.data.Dataset.from_tensor_slices(places)
        .batch(BATCH)
        .map(
            lambda at: (tf.gather(text, at[:, None] + np.arange(-CONTEXT, 0)), tf.gather(text, at))
        )
        .prefetch(2)
    )


class NextToken:
    """Mixes the rows of the last few tokens into a query for the next one."""

    def __init__(self) -> None:
        self.contexts = carls.Table(DIM, name="contexts")
        self.targets = carls.Table(DIM, name="targets")
        self.mixer = keras.Sequential(
            [
                keras.Input([CONTEXT, DIM]),
                keras.layers.Flatten(),
                keras.layers.Dense(2 * DIM, activation="relu"),
                keras.layers.Dense(DIM),
            ]
        )
        self.optimizer = keras.optimizers.Adam(3e-3)

    def query(self, context: tf.Tensor, training: bool) -> tf.Tensor:
        return self.mixer(self.contexts.lookup(context, training))

    @tf.function(reduce_retracing=True)
    def train_step(self, context: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = self.targets.sampled_softmax_loss(target, self.query(context, True), NUM_SAMPLES)
        # This call trains both tables. The optimizer is for the dense layers alone.
        weights = self.mixer.trainable_variables
        gradients, _ = tape.gradient(loss, [weights, self.targets.trainable_variables])
        self.optimizer.apply(gradients, weights)
        return loss

    def predict(self, context: tf.Tensor, k: int) -> tf.Tensor:
        return self.targets.top_k(self.query(context, False), k).keys


def train(model: NextToken, batches: tf.data.Dataset) -> None:
    losses, every = [], max(len(batches) // 8, 1)
    for step, (context, target) in enumerate(batches, 1):
        losses.append(float(model.train_step(context, target)))
        if step % every == 0:
            print(
                f"step {step:,} of {len(batches):,}: loss {np.mean(losses[-every:]):.2f}",
                flush=True,
            )


def recall(model: NextToken, batches: tf.data.Dataset) -> float:
    hits = [
        tf.reduce_any(model.predict(context, 10) == target[:, None], 1)
        for context, target in batches
    ]
    return float(np.concatenate(hits).mean())


def baseline_recall(train_tokens: list[str], batches: tf.data.Dataset) -> float:
    counts = collections.Counter(token for token in train_tokens if token)
    commonest = tf.constant([token for token, _ in counts.most_common(10)])
    hits = [tf.reduce_any(commonest == target[:, None], 1) for _, target in batches]
    return float(np.concatenate(hits).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, help="read only this many files")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)

    train_tokens, held_out = read_library(Path(sysconfig.get_path("stdlib")), args.files)
    if not train_tokens or not held_out:
        parser.error("too few source files to hold some out")
    model = NextToken()
    print(f"Training on {len(train_tokens):,} tokens, from empty tables.")
    train(model, examples(train_tokens))
    print(f"The vocabulary grew to {len(model.targets):,} tokens.\n")

    test = examples(held_out, 50_000)
    print(f"recall@10 on held-out files: {recall(model, test):.3f}")
    print(f"recall@10 of the most frequent tokens: {baseline_recall(train_tokens, test):.3f}\n")
    for prompt in ("for i in", "def __init__(", "os.path.", "if x is not", "\nimport", "\nraise"):
        context = ([""] * CONTEXT + tokenize(prompt))[-CONTEXT:]
        best = model.predict(tf.constant([context]), 5)[0].numpy()
        print(f"{prompt.strip():>16}  {', '.join(repr(token.decode()) for token in best)}")


if __name__ == "__main__":
    main()
