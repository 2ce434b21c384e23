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

import tensorflow as tf
import webencodings

import carls_ops as carls

WINDOW = 5
# For each word. gensim draws five for each of its neighbours, of which there are about six.
NEGATIVES = 30
# Words that are more frequent than this are thinned out.
COMMON = 1e-3
BATCH_BYTES = 1 << 15


def read_texts(path: Path) -> Iterator[str]:
    """Yields a file's text, a few whole lines at a time."""
    with path.open("rb") as file:
        blocks = iter(functools.partial(file.read, BATCH_BYTES), b"")
        # The last block is held back, or a last line with no end would be a batch of its own.
        held = [""]
        for text in webencodings.iter_decode(blocks, "utf-8", "strict")[0]:
            if "\n" in held[-1]:
                finished, _, rest = "".join(held).rpartition("\n")
                yield finished
                held = [rest]
            held.append(text.replace("\r", "\n"))
        yield "".join(held)


def read_batches(paths: list[Path]) -> Iterator[list[str]]:
    """Yields a few lines at a time."""
    for path in paths:
        try:
            for text in filter(None, read_texts(path)):
                yield unicodedata.normalize("NFC", text).replace("\xa0", " ").split("\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8: {error}") from error


class SkipGram:
    def __init__(self, dim: int, min_count: int) -> None:
        # Only its keys and counts matter. They decide which words the other two get to see.
        self.vocabulary = carls.Table(1, name="vocabulary", min_count=min_count)
        self.total = tf.Variable(0.0, dtype=tf.float64)
        rule = carls.optimizers.rowwise_adagrad()
        self.words = carls.Table(dim, name="words", optimizer=rule)
        self.contexts = carls.Table(dim, name="contexts", optimizer=rule)

    def count(self, words: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            rows = self.vocabulary.lookup(words)
        tape.gradient(rows, self.vocabulary.trainable_variables)
        self.total.assign_add(tf.cast(tf.size(words), tf.float64))

    def keep(self, words: tf.Tensor) -> tf.Tensor:
        """Drops words below `min_count`, and thins out common ones as word2vec does."""
        counts = tf.cast(self.vocabulary.counts(words), tf.float32)
        rarity = COMMON * tf.cast(self.total, tf.float32) / counts
        return (counts > 0) & (tf.random.uniform(tf.shape(words)) < tf.sqrt(rarity) + rarity)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string), tf.TensorSpec([], tf.bool)])
    def train_step(self, lines: tf.Tensor, first_pass: tf.Tensor) -> tf.Tensor:
        """Returns the number of words read."""
        sentences = tf.strings.split(lines)
        if first_pass:
            self.count(sentences.values)
        kept = tf.where(self.keep(sentences.values))[:, 0]
        words = tf.gather(sentences.values, kept)
        neighbours = neighbours_of(words, tf.gather(sentences.value_rowids(), kept))
        with tf.GradientTape() as tape:
            loss = self.contexts.sampled_sigmoid_loss(
                neighbours, self.words.lookup(words), 2 * WINDOW + NEGATIVES, correct=False
            )
        tape.gradient(loss, self.words.trainable_variables)
        return tf.size(sentences.values)


def neighbours_of(words: tf.Tensor, sentences: tf.Tensor) -> tf.RaggedTensor:
    """Returns the words around each one in its sentence, out to a random distance."""
    offsets = tf.constant([offset for offset in range(-WINDOW, WINDOW + 1) if offset])
    reach = tf.random.uniform([tf.size(words), 1], 1, WINDOW + 1, tf.int32)
    places = tf.range(tf.size(words))[:, None] + offsets
    around = tf.gather(tf.pad(sentences, [[WINDOW, WINDOW]], constant_values=-1), places + WINDOW)
    near = (tf.abs(offsets) <= reach) & (around == sentences[:, None])
    return tf.gather(words, tf.ragged.boolean_mask(places, near))


def time_gensim(args: argparse.Namespace) -> tuple[float, float]:
    """Returns the seconds that gensim takes to find the vocabulary, and then to train."""
    from gensim.models import Word2Vec

    class Sentences:
        def __iter__(self) -> Iterator[list[str]]:
            return (line.split() for lines in read_batches(args.files) for line in lines)

    model = Word2Vec(
        vector_size=args.dim,
        sg=1,
        window=WINDOW,
        sample=COMMON,
        min_count=args.min_count,
        workers=len(os.sched_getaffinity(0)),
    )
    start = time.perf_counter()
    model.build_vocab(Sentences())
    counted = time.perf_counter()
    model.train(Sentences(), total_examples=model.corpus_count, epochs=args.epochs)
    return counted - start, time.perf_counter() - counted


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
        read = sum(
            int(model.train_step(lines, epoch == 0))
            for epoch in range(args.epochs)
            for lines in read_batches(args.files)
        )
        seconds = time.perf_counter() - start
        if len(model.words) == 0:
            raise ValueError(f"none of the {read:,} words read came {args.min_count} times")
        model.words.save_word2vec(args.output)
    except (OSError, ValueError, tf.errors.OpError) as error:
        parser.error(str(error))

    print(f"{len(model.words):,} vectors are in {args.output}")
    print(f"words a second: {read / seconds:.0f}")
    if args.gensim:
        counting, training = time_gensim(args)
        print(f"gensim's words a second: {read / (counting + training):.0f}")
        print(f"gensim's without its vocabulary pass: {read / training:.0f}")


if __name__ == "__main__":
    main()
