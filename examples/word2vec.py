"""Skip-gram over a stream of text files, with no pass to build a vocabulary first.

Each line is a sentence, and white space separates its words. gensim opens the result.
"""

import argparse
import functools
import os
import time
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
import webencodings

import carls_ops as carls

WINDOW = 5
NEGATIVES = 64
# Words that are more frequent than this are thinned out.
COMMON = 1e-3
LEARNING_RATE = 0.3
# A word comes in bursts, so each batch is picked from all over a long block of text.
BLOCK_BYTES = 1 << 19
BATCH = 1024


def read_texts(path: Path) -> Iterator[str]:
    """Yields a file's text, a block of whole lines at a time."""
    with path.open("rb") as file:
        blocks = iter(functools.partial(file.read, BLOCK_BYTES), b"")
        # The last block is held back, or a last line with no end would be a block of its own.
        held = [""]
        for text in webencodings.iter_decode(blocks, "utf-8", "strict")[0]:
            if "\n" in held[-1]:
                finished, _, rest = "".join(held).rpartition("\n")
                yield finished
                held = [rest]
            held.append(text.replace("\r", "\n"))
        yield "".join(held)


def read_batches(paths: list[Path]) -> Iterator[list[str]]:
    """Yields the lines of each block."""
    for path in paths:
        try:
            for text in filter(None, read_texts(path)):
                yield unicodedata.normalize("NFC", text).replace("\xa0", " ").split("\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8: {error}") from error


class SkipGram:
    def __init__(self, dim: int, min_count: int) -> None:
        self.vocabulary = carls.Counter(min_count=min_count)
        # From so large an accumulator, a rare word's steps follow the size of its gradient.
        rule = carls.optimizers.rowwise_adagrad(LEARNING_RATE, initial_accumulator=0.3)
        small, zeros = carls.initializers.uniform(-0.01, 0.01), carls.initializers.zeros()
        self.words = carls.Table(dim, name="words", optimizer=rule, initializer=small)
        self.contexts = carls.Table(dim, name="contexts", optimizer=rule, initializer=zeros)

    def keep(self, words: tf.Tensor) -> tf.Tensor:
        """Drops words below `min_count`, and thins out common ones as word2vec does."""
        counts = tf.cast(self.vocabulary.counts(words), tf.float32)
        rarity = COMMON * tf.cast(self.vocabulary.total(), tf.float32) / counts
        return (counts > 0) & (tf.random.uniform(tf.shape(words)) < tf.sqrt(rarity) + rarity)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string), tf.TensorSpec([], tf.bool)])
    def train_block(self, lines: tf.Tensor, first_pass: tf.Tensor) -> tf.Tensor:
        """Returns the number of words read."""
        sentences = tf.strings.split(lines)
        if first_pass:
            self.vocabulary.update(sentences.values)
        kept = tf.where(self.keep(sentences.values))[:, 0]
        words = tf.gather(sentences.values, kept)
        lines_of_words = tf.gather(sentences.value_rowids(), kept)
        batches = tf.size(words) // BATCH + 1
        for start in tf.range(batches):
            places = tf.range(start, tf.size(words), batches)
            neighbours = neighbours_of(places, words, lines_of_words)
            with tf.GradientTape() as tape:
                rows = self.words.lookup(tf.gather(words, places))
                loss = self.contexts.sampled_softmax_loss(
                    neighbours, rows, 2 * WINDOW + NEGATIVES, reduction="sum"
                )
            tape.gradient(loss, self.contexts.trainable_variables)  # Trains both tables.
        return tf.size(sentences.values)

    def fit(self, paths: list[Path], epochs: int) -> int:
        """Trains at a rate that falls to zero. Returns the number of words read."""
        words, size = 0, sum(path.stat().st_size for path in paths)
        for epoch in range(epochs):
            done = 0
            for lines in read_batches(paths):
                left = 1 - (epoch + done / max(size, done + 1)) / epochs
                for table in (self.words, self.contexts):
                    table.set_learning_rate(LEARNING_RATE * left)
                words += int(self.train_block(tf.constant(lines), epoch == 0))
                done += len("\n".join(lines).encode())
            size = done
        return words


def neighbours_of(places: tf.Tensor, words: tf.Tensor, lines: tf.Tensor) -> tf.RaggedTensor:
    """Returns the words around each place in its line, out to a random distance."""
    offsets = tf.constant([offset for offset in range(-WINDOW, WINDOW + 1) if offset])
    reach = tf.random.uniform([tf.size(places), 1], 1, WINDOW + 1, tf.int32)
    wanted = places[:, None] + offsets
    around = tf.clip_by_value(wanted, 0, tf.size(words) - 1)
    same_line = tf.gather(lines, around) == tf.gather(lines, places)[:, None]
    near = (tf.abs(offsets) <= reach) & (around == wanted) & same_line
    return tf.gather(words, tf.ragged.boolean_mask(around, near))


def train_gensim(
    paths: list[Path], dim: int, min_count: int, epochs: int, seed: int = 1
) -> tuple[Any, float, float]:
    """Returns gensim's vectors, its seconds to find the vocabulary, and those to train."""
    from gensim.models import Word2Vec

    class Sentences:
        def __iter__(self) -> Iterator[list[str]]:
            return (line.split() for lines in read_batches(paths) for line in lines)

    model = Word2Vec(
        vector_size=dim,
        sg=1,
        window=WINDOW,
        sample=COMMON,
        min_count=min_count,
        seed=seed,
        workers=len(os.sched_getaffinity(0)),
    )
    start = time.perf_counter()
    model.build_vocab(Sentences())
    counted = time.perf_counter()
    model.train(Sentences(), total_examples=model.corpus_count, epochs=epochs)
    return model.wv, counted - start, time.perf_counter() - counted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, default=Path("vectors.txt"))
    parser.add_argument("--dim", type=int, default=100)
    parser.add_argument("--min-count", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--gensim", action="store_true", help="also time gensim on this text")
    args = parser.parse_args()
    try:
        model = SkipGram(args.dim, args.min_count)
        start = time.perf_counter()
        read = model.fit(args.files, args.epochs)
        seconds = time.perf_counter() - start
        if len(model.words) == 0:
            raise ValueError(f"none of the {read:,} words read came {args.min_count} times")
        model.words.save_word2vec(args.output)
    except (OSError, ValueError, tf.errors.OpError) as error:
        parser.error(str(error))

    print(f"{len(model.words):,} vectors are in {args.output}")
    print(f"words a second: {read / seconds:.0f}")
    if args.gensim:
        _, counting, training = train_gensim(args.files, args.dim, args.min_count, args.epochs)
        print(f"gensim's words a second: {read / (counting + training):.0f}")
        print(f"gensim's without its vocabulary pass: {read / training:.0f}")


if __name__ == "__main__":
    main()
