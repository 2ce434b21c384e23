"""Tables that are opened from saves and archives, to be read."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import carls_lite
from carls_lite import Archive

from .helpers import gaussian, names, opened, rows_in, run_code, table_of

pytestmark = pytest.mark.one_store


def test_a_refresh_reads_only_the_changes_and_a_damaged_one_changes_nothing(tmp_path):
    table, archive = table_of(gaussian(200, 4)), Archive(tmp_path)
    archive.save(table)
    lite, (whole,) = carls_lite.open(tmp_path), tmp_path.glob("*.carls")
    for key in ("k1", "k2"):
        table.remove([key])
        archive.save(table)
    (last,) = tmp_path.glob("3-*.carls")
    good = last.read_bytes()
    last.write_bytes(good[:-9] + bytes([good[-9] ^ 1]) + good[-8:])
    with pytest.raises(carls_lite.DataLossError, match=last.name):
        lite.refresh()
    assert (lite.version, len(lite)) == (1, 200)
    last.write_bytes(good)
    whole.unlink()
    assert (lite.refresh(), len(lite)) == (3, 198)


def test_bad_arguments_are_named(tmp_path):
    lite = opened(table_of(gaussian(3, 2)), tmp_path)
    numbered = opened(table_of(gaussian(1, 2), [2**63 + 1], key_dtype="int64"), tmp_path)
    assert numbered.contains(np.uint64([2**63 + 1, 1])).tolist() == [True, False]
    (tmp_path / "text").write_text("no table at all, but long enough for a record")
    for call, kind, text in [
        (lambda: carls_lite.open(tmp_path / "absent"), FileNotFoundError, "absent"),
        (lambda: carls_lite.open(tmp_path), carls_lite.NotFoundError, "no version"),
        (lambda: carls_lite.open(tmp_path / "text"), carls_lite.DataLossError, "text"),
        (lambda: carls_lite.open(tmp_path / "table.carls", "u"), FileNotFoundError, "no table 'u'"),
        (lambda: carls_lite.connect("nowhere", "t"), ValueError, "HOST:PORT"),
        (lambda: lite["absent"], KeyError, "absent"),
        (lambda: ["k0"] in lite, TypeError, "one key"),
        (lambda: list(lite), TypeError, "not iterable"),
        (lambda: lite.lookup([7]), TypeError, "is 7 .int., but must be a string"),
        (lambda: lite.lookup(["a", ["b"]]), TypeError, "must be a list, as others are"),
        (lambda: lite.lookup("a" * 70_000), ValueError, "a key of 70000 bytes"),
        (lambda: lite.lookup(["a"], combiner="sum"), ValueError, "a batch of lists"),
        (lambda: lite.lookup([["a"]], combiner="sum", weights=[1]), ValueError, "weights has"),
        (lambda: numbered.lookup([1.5]), TypeError, "is 1.5"),
        (lambda: numbered.lookup([True]), TypeError, "is True"),
        (lambda: numbered.lookup([2**64]), TypeError, "fits in 64 bits"),
        (lambda: numbered.lookup([2**64 - 1]), ValueError, "padding key"),
        (lambda: lite.top_k([1, 2, 3], 1), ValueError, "last dimension 3"),
        (lambda: lite.top_k(1, 1), ValueError, "is a scalar"),
        (lambda: lite.top_k(["a", "b"], 1), TypeError, "array of numbers"),
        (lambda: lite.top_k([1, np.nan], 1), ValueError, "inputs"),
        (lambda: lite.top_k([1, 2], 0), ValueError, "k is 0"),
        (lambda: lite.top_k([1, 2], 1, recall=2), ValueError, "recall is 2"),
        (lambda: lite.top_k([[1, 2]] * 2, 1, exclude=["a"] * 3), ValueError, "is deny"),
        (lambda: lite.top_k(np.ones([2**20, 2]), 2**20), carls_lite.Error, "MB of memory"),
    ]:
        with pytest.raises(kind, match=text):
            call()


def test_threads_that_share_scans_get_their_own_answers_while_it_refreshes(tmp_path):
    table, archive = table_of(gaussian(40_000, 64)), Archive(tmp_path)
    table.tag(names(40_000)[::2], "even")
    archive.save(table)
    lite, queries = carls_lite.open(tmp_path), gaussian(12, 64, seed=1)
    table.assign(["far"], np.zeros([1, 64]))
    archive.save(table)

    def search(q):
        filters = [{}, {"with_tags": "even"}, {"deny": names(2000)}][q % 3]
        return [part.tolist() for part in lite.top_k(queries[q], 1 + q, **filters)]

    expected, start = [search(q) for q in range(12)], threading.Barrier(12)

    def repeat(q):
        start.wait()
        while lite._view.combined_searches < 100 or lite.version < 2:
            assert search(q) == expected[q]
            if q == 0 and lite._view.combined_searches > 30:
                lite.refresh()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(repeat, range(12)))
    assert "far" in lite


def test_a_table_that_is_opened_at_a_version_stays_there(tmp_path):
    archive, table = Archive(tmp_path / "archive", keep=2), table_of([[1]], name="t")
    for value in (1, 2):
        table.assign(["k0"], [[value]])
        archive.save(table)
    first, second = (carls_lite.open(tmp_path / "archive", version=number) for number in (1, 2))
    archive.save(table_of([[3]], name="t"), replace=True)
    assert [(own.refresh(), own.version, rows_in(own)) for own in (first, second)] == [
        (1, 1, {b"k0": [1]}),
        (2, 2, {b"k0": [2]}),
    ]
    table.save(tmp_path / "save")
    for name, version, kind, text in [
        ("archive", 1, carls_lite.NotFoundError, r"no version 1\. It has \[2, 3\]"),
        ("archive", 0, carls_lite.NotFoundError, "no version 0"),
        ("archive", 2.0, TypeError, "version is 2.0"),
        ("save", 1, ValueError, "version is 1, but .* is no archive"),
        ("absent", 1, carls_lite.NotFoundError, "absent"),
    ]:
        with pytest.raises(kind, match=text):
            carls_lite.open(tmp_path / name, version=version)


def test_an_archive_is_written_and_opened_without_the_heavy_libraries(tmp_path):
    code = """
        import sys, carls_lite
        carls_lite.Archive(sys.argv[1]).save(carls_lite.Table(2))
        carls_lite.Archive(sys.argv[1]).restore(carls_lite.Table(2))
        carls_lite.open(sys.argv[1])
        print(*sys.modules)
        """
    heavy = {
        "tensorflow",
        "carls_ops",
        "google.protobuf",
        "obstore",
        "onnxruntime",
        "pandas",
        "tqdm",
    }
    assert not heavy & set(run_code(code, tmp_path).split())


def test_without_tensorflow_it_searches_serves_and_forks(tmp_path):
    table = table_of(gaussian(40_000, 64), name="t")
    Archive(tmp_path / "archive").save(table)
    table_of([[1]]).save(tmp_path / "small.carls")
    code = """
        import json, os, sys, threading
        import carls_lite
        from carls_lite import _cli, _server

        items = carls_lite.open("archive")
        near = lambda table: table.neighbors("k1", 3).keys.astype(str).tolist()
        expected, done = near(items), threading.Event()

        def search():
            while not done.is_set():
                near(items), items.refresh()

        threads = [threading.Thread(target=search) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                os._exit(near(items) != expected or items.refresh() != 1)
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        with _server.Server(follow="archive", http_port=0) as server:
            assert near(carls_lite.connect(server.address, "t")) == expected
        assert _cli.main(["inspect", "small.carls"]) == 0
        assert not {"tensorflow", "keras", "carls_ops"} & set(sys.modules)
        print(json.dumps(expected))
        """
    found = json.loads(run_code(code, cwd=tmp_path).splitlines()[-1])
    assert found == table.neighbors("k1", 3).keys.astype(str).tolist()
