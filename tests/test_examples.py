"""The examples, and the code in the README, the docs and the docstrings."""

import doctest
import importlib
import pkgutil
import re
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
from gensim.models import KeyedVectors
from support import ROOT, run_python

import carls_lite
import carls_ops as carls

pytestmark = pytest.mark.one_store
RATINGS = ROOT.parent / "shared/data/movietweetings/ratings.dat"
needs_ratings = pytest.mark.skipif(
    not RATINGS.exists(), reason=f"MovieTweetings is not at {RATINGS}"
)
movie_data = runpy.run_path(str(ROOT / "examples/movie_data.py"))
MODULES = [
    module.name
    for package in (carls, carls_lite)
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    if "__main__" not in module.name
]
# Of next_movie.py, with its defaults.
SINGLE_PROCESS_RECALL = 0.293
EVENTS = "1::007::9::30\n1::7::9::10\n2::5::1::20\n1::3::9::30\n"


def figure(output, label):
    return float(re.search(rf"^{label}: (\S+)", output, re.MULTILINE)[1])


def test_a_searcher_sees_the_recall_rise_as_two_trainers_work():
    output = run_python(ROOT / "examples/shared_table.py").stdout
    recalls = [float(found) for found in re.findall(r"recall@10 (\S+)", output)]
    assert recalls[0] == 0
    assert recalls[-1] > 0.9
    assert "step  1200" in output.splitlines()[-1]


def test_the_daily_loop_resumes_forgets_and_rolls_a_bad_day_back(tmp_path, capsys):
    run = runpy.run_path(str(ROOT / "examples/daily_loop.py"))["run"]
    run(tmp_path, days=3)
    run(tmp_path, days=3)
    output = capsys.readouterr().out
    assert re.findall(r"(?:from|back to) version (\d+)", output) == ["3", "3"]
    days = re.findall(r"version (\d+): (\d+) items, recall@5 (\S+)", output)
    assert [version for version, _, recall in days if float(recall) < 0.5] == ["4"]
    assert days[-1][:2] == ("7", "600")


def test_next_token_beats_its_baseline():
    output = run_python(ROOT / "examples/next_token.py", "--files", 60).stdout
    baseline = figure(output, "recall@10 of the most frequent tokens")
    assert figure(output, "recall@10 on held-out files") > baseline + 0.1


@needs_ratings
@pytest.mark.parametrize(("loss", "target"), [("softmax", 0.285), ("sigmoid", 0.27)])
def test_next_movie_reaches_its_target(loss, target):
    output = run_python(ROOT / "examples/next_movie.py", RATINGS, "--loss", loss).stdout
    assert "4,692 held out" in output
    assert figure(output, "recall@20 of the most popular movies") == 0.224
    assert figure(output, "recall@20") >= target


@needs_ratings
def test_the_ranking_model_does_as_well_as_on_stock_layers():
    output = run_python(ROOT / "examples/ranking.py", RATINGS, "--rows", "bfloat16", "stock").stdout
    stock = figure(output, "AUC on stock rows")
    assert stock > 0.76
    assert figure(output, "AUC on bfloat16 rows") == pytest.approx(stock, abs=0.004)


@needs_ratings
def test_next_movie_keras_trains_reloads_and_serves():
    output = run_python(ROOT / "examples/next_movie_keras.py", RATINGS).stdout
    assert figure(output, "recall@20 after reloading") == figure(output, "recall@20") >= 0.275
    assert len(re.findall(r"^  .+ \(\d{4}\)$", output, re.MULTILINE)) == 15


@needs_ratings
def test_two_towers_reach_their_target_and_rank_new_movies():
    output = run_python(ROOT / "examples/two_tower.py", RATINGS).stdout
    assert figure(output, "recall@20") >= 0.285
    new_movies = int(re.search(r"(\d+) movies were never trained on", output)[1])
    assert figure(output, "their recall@20 among new movies") > 1.5 * 20 / new_movies


@needs_ratings
def test_the_transformer_beats_the_most_popular_movies():
    output = run_python(ROOT / "examples/sequence.py", RATINGS, "--epochs", 3).stdout
    assert (
        figure(output, "recall@20") > figure(output, "recall@20 of the most popular movies") + 0.02
    )


@needs_ratings
def test_a_warm_start_with_accumulators_keeps_its_recall(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("next_movie")
    keras.utils.set_random_seed(0)
    task = example.movie_data.make_task(example.movie_data.read_sequences(RATINGS))
    trained = example.NextMovie("softmax", "adagrad")
    for _ in range(2):
        trained.train_epoch(task.train)

    def recall_lost(**state):
        model = example.NextMovie("softmax", "adagrad")
        for old, new in ((trained.watched, model.watched), (trained.movies, model.movies)):
            keys, matrix = old.to_tensors()
            new.assign(keys, matrix, counts=old.counts(keys), **state)
        for batch in example.movie_data.shuffled(task.train, 256).take(10):
            model.train_step(*batch)
        return trained.recall(task) - model.recall(task)

    assert recall_lost() > 0.015
    assert recall_lost(slots={"accumulator": 0.1}) < 0.005


@needs_ratings
@pytest.mark.gigabytes(4)
def test_a_cluster_comes_close_to_one_process():
    output = run_python(ROOT / "examples/cluster.py", RATINGS).stdout
    assert figure(output, "recall@20") >= SINGLE_PROCESS_RECALL - 0.01


def test_word2vec_writes_topics_that_gensim_reads(tmp_path):
    random = np.random.default_rng(0)
    for topic, encoding in (("é", "utf-8-sig"), ("b", "utf-16")):
        lines = [" ".join(f"{topic}{i}" for i in random.integers(60, size=12)) for _ in range(4000)]
        (tmp_path / topic).write_text(
            "\r\n".join([*lines, "rare " * 4, "e\u03011\xa0b1 " * 9]), encoding
        )
    script, vectors = ROOT / "examples/word2vec.py", tmp_path / "vectors.txt"
    options = ["--output", vectors, "--dim", 8, "--min-count", 9, "--gensim"]
    output = run_python(script, tmp_path / "é", tmp_path / "b", *options).stdout
    assert figure(output, "words a second") > 0 < figure(output, "gensim's words a second")
    found = KeyedVectors.load_word2vec_format(vectors)
    assert set(found.index_to_key) == {f"{topic}{i}" for topic in "éb" for i in range(60)}
    assert all(found.most_similar(word)[0][0][0] == word[0] for word in found.index_to_key)


@pytest.mark.parametrize(
    "data",
    [
        EVENTS.encode(),
        EVENTS.encode("utf-8-sig"),
        EVENTS.encode("utf-16"),
        EVENTS.replace("\n", " \r\n\r\n").replace("::", " :: ").encode(),
    ],
)
def test_ratings_read_alike_however_they_were_saved(tmp_path, data):
    (tmp_path / "ratings").write_bytes(data)
    assert movie_data["read_sequences"](tmp_path / "ratings") == [["7", "007", "3"], ["5"]]


@pytest.mark.parametrize("line", ["1,2,3,4", "1::2::3::noon", "1::::3::4"])
def test_a_bad_line_of_ratings_is_named(tmp_path, line):
    (tmp_path / "ratings").write_text(EVENTS + line)
    with pytest.raises(ValueError, match="line 5"):
        movie_data["read_sequences"](tmp_path / "ratings")


def test_docstring_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"carls": carls, "tf": tf, "keras": keras, "np": np}
    modules = [importlib.import_module(name) for name in MODULES]
    # A class that gives a public module as its own is not found in its file's.
    found = [test for module in modules for test in doctest.DocTestFinder().find(module)]
    for package in (carls, carls.layers):
        for kind in vars(package).values():
            if isinstance(kind, type) and kind.__module__ == package.__name__:
                found += doctest.DocTestFinder().find(kind, module=False)
    runner = doctest.DocTestRunner()
    for test in {test.docstring: test for test in found}.values():
        test.globs |= names
        runner.run(test)
    assert runner.failures == 0
    sources = [path.read_text() for path in ROOT.glob("carls_*/**/*.py")]
    assert runner.tries == sum(len(re.findall(r"(?m)^ *>>> ", source)) for source in sources)


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, path, anchor))
    assert not broken


def test_the_index_names_every_example():
    index = (ROOT / "examples/README.md").read_text()
    assert [path.name for path in ROOT.glob("examples/*.py") if path.name not in index] == []


PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("blocks", PAGES.values(), ids=PAGES)
def test_the_code_of_a_page_runs(tmp_path, monkeypatch, blocks):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    assert {"carls", "carls_lite"} & runpy.run_path("page.py").keys()
