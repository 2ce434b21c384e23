"""The examples that reproduce papers, on small data in the papers' formats."""

import gzip
import importlib
import re
import sys

import numpy as np
import pytest
from support import ROOT

pytestmark = pytest.mark.one_store
LISTS = "ada tea jam\nbo 007\nada café\n"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.fixture
def last_figures(example, monkeypatch, capsys):
    def run(name, k, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        example(name).main()
        lines = capsys.readouterr().out.splitlines()
        figures = rf"recall@{k} (\S+) ndcg@{k} (\S+)"
        popular = re.fullmatch(f"the most popular items: {figures}", lines[-2])
        return [float(found[1]) for found in (popular, re.fullmatch(figures, lines[-1]))]

    return run


def write(path, lists):
    text = "".join(f"u{user} {' '.join(map(str, own))}\n" for user, own in enumerate(lists))
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def test_collaborative_finds_a_users_group(last_figures, tmp_path):
    lists = [20 * (user % 10) + np.random.default_rng(user).permutation(20) for user in range(120)]
    train = write(tmp_path / "train.txt.gz", [own[:10] for own in lists])
    test = write(tmp_path / "test.txt", [own[10:13] for own in lists])
    popular, recall = last_figures("collaborative", 20, train, test, "--epochs", 3)
    assert popular < 0.2
    assert recall > 0.8


def test_next_item_follows_a_chain(last_figures, tmp_path):
    chains = [(7 * user + np.arange(8)) % 150 for user in range(150)]
    popular, recall = last_figures("next_item", 10, write(tmp_path / "s", chains), "--epochs", 3)
    assert popular < 0.2
    assert recall > 0.8


@pytest.mark.parametrize(
    "data",
    [
        LISTS.encode("utf-8-sig"),
        LISTS.encode("utf-16"),
        LISTS.replace("\n", " \r\n\r\n").replace(" ", "\t").encode(),
        gzip.compress(LISTS.encode(), mtime=0),
    ],
    ids=["mark", "utf-16", "blanks", "gzip"],
)
def test_lists_read_alike_however_they_were_saved(example, tmp_path, data):
    (tmp_path / "lists").write_bytes(data)
    expected = {"ada": ["tea", "jam", "café"], "bo": ["007"]}
    assert example("item_lists").read(tmp_path / "lists") == expected


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "expected lines of"),
        (b"1,2,3\n", "but got '1,2,3"),
        (LISTS.encode("latin-1"), "is not UTF-8"),
        (gzip.compress(LISTS.encode(), mtime=0)[:-6], "is damaged"),
    ],
    ids=["empty", "commas", "latin-1", "cut"],
)
def test_a_bad_file_of_lists_is_named(example, tmp_path, data, cause):
    (tmp_path / "lists").write_bytes(data)
    with pytest.raises(ValueError, match=f"lists.*{cause}"):
        example("item_lists").read(tmp_path / "lists")
