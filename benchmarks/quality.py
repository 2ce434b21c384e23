"""How well the examples learn, as the mean of three seeds, and how soon beside their peers."""

import gzip
import importlib
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import stock_table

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


def beside_stock(ours: Callable[[], Figures], stock: Callable[[], Figures]) -> dict[str, Any]:
    results = {"ours": over_seeds("ours", ours), "stock": over_seeds("stock", stock, SEEDS[:1])}
    ratio = results["stock"]["means"]["seconds"] / results["ours"]["means"]["seconds"]
    print(f"stock's time over ours: {ratio:.2f}")
    return {**results, "ratio": ratio}


def gowalla(data: Path, _: Path) -> dict[str, Any]:
    run, read = example("collaborative").run, example("item_lists").read
    files = [read(data / f"gowalla/{name}.txt.gz") for name in ("train", "test")]
    users = {user for lists in files for user in lists}
    items = {item for lists in files for own in lists.values() for item in own}
    stock = partial(
        example("benchmarks.stock_models").Collaborative, sizes=(len(users), len(items))
    )
    return beside_stock(
        partial(run, *files), partial(run, *stock_table.numbered(*files), kind=stock)
    )


def beauty(data: Path, _: Path) -> dict[str, Any]:
    run, lists = (
        example("next_item").run,
        example("item_lists").read(data / "beauty/sequences.txt.gz"),
    )
    (numbers,), stock = stock_table.numbered(lists), example("benchmarks.stock_models").NextItem
    return beside_stock(partial(run, lists.values()), partial(run, numbers.values(), kind=stock))


def movies(data: Path, _: Path) -> dict[str, Any]:
    reader = example("movie_data")
    task = reader.make_task(reader.read_sequences(data / "movietweetings/ratings.dat"))

    def run() -> Figures:
        model = example("next_movie").NextMovie("softmax", "adagrad")
        for _ in range(example("next_movie").EPOCHS):
            model.train_epoch(task.train)
        return {"recall_at_20": model.recall(task)}

    return over_seeds("ours", run)


def words(_: Path, output: Path) -> dict[str, Any]:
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


def run(data: Path, output: Path, only: str) -> dict[str, Any]:
    results = {}
    for task in (gowalla, beauty, words, movies):
        if only in task.__name__:
            print(task.__name__, flush=True)
            results[task.__name__] = task(data, output)
    return results
