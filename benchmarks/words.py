"""How well the word2vec example learns beside gensim, as the mean of three seeds."""

import gzip
import importlib
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

SEEDS = (0, 1, 2)
GCIDE = Path("/usr/share/dictd/gcide.dict.dz")
LINE_WORDS = 1000
WORD_EPOCHS = 3
Figures = dict[str, float]


def example(name: str) -> Any:
    folder = str(Path(__file__).parent.parent / "examples")
    if folder not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)


def over_seeds(
    name: str, run: Callable[[], Figures], seeds: tuple[int, ...] = SEEDS
) -> dict[str, Any]:
    runs = []
    for seed in seeds:
        keras.utils.set_random_seed(seed)
        runs.append(run())
    means = {figure: float(np.mean([each[figure] for each in runs])) for figure in runs[0]}
    print(
        f"{name}: " + ", ".join(f"{figure} {mean:.4g}" for figure, mean in means.items()),
        flush=True,
    )
    return {"means": means, "runs": runs}


def run(output: Path) -> dict[str, Any]:
    from gensim.models import KeyedVectors

    word2vec, paths = example("word2vec"), [output / "gcide.txt"]
    found = re.findall(rb"[a-z]+", gzip.decompress(GCIDE.read_bytes()).lower())
    lines = (b" ".join(found[i : i + LINE_WORDS]) for i in range(0, len(found), LINE_WORDS))
    paths[0].write_bytes(b"\n".join(lines))
    seeds = iter(SEEDS)

    def ours() -> Figures:
        start = time.perf_counter()
        model = word2vec.SkipGram(100, 5)
        model.fit(paths, WORD_EPOCHS)
        seconds = time.perf_counter() - start
        keys = model.vocabulary.most_common(len(model.vocabulary)).keys
        keys = tf.boolean_mask(keys, model.words.contains(keys))
        vectors = KeyedVectors(100)
        vectors.add_vectors(
            [key.decode() for key in keys.numpy()], model.words.lookup(keys).numpy()
        )
        return {**_judged(vectors), "seconds": seconds}

    def gensim() -> Figures:
        vectors, *seconds = word2vec.train_gensim(paths, 100, 5, WORD_EPOCHS, next(seeds))
        return {**_judged(vectors), "seconds": sum(seconds)}

    return {"ours": over_seeds("ours", ours), "gensim": over_seeds("gensim", gensim)}


def _judged(vectors: Any) -> Figures:
    """The vectors must come commonest first."""
    from gensim.test.utils import datapath

    return {
        "wordsim": vectors.evaluate_word_pairs(datapath("wordsim353.tsv"))[1][0],
        "simlex": vectors.evaluate_word_pairs(datapath("simlex999.txt"))[1][0],
        "analogies": vectors.evaluate_word_analogies(datapath("questions-words.txt"), 15_000)[0],
    }
