"""carls_lite gives a table's answers, without TensorFlow."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from servers import tables_on
from support import ROOT, count, gaussian, names, rows_of, run_python, table_of

import carls_lite
import carls_ops as carls

pytestmark = pytest.mark.one_store
FIXTURES = ROOT / "tests/fixtures"


def plain(result):
    if isinstance(result, tuple):
        return [plain(part) for part in result]
    if isinstance(result, tf.RaggedTensor):
        return result.to_list()
    array = np.asarray(result)
    is_ragged = array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray)
    return [plain(part) for part in array] if is_ragged else array.tolist()


def opened(table, tmp_path):
    table.save(tmp_path / "table.carls")
    return carls_lite.open(tmp_path / "table.carls")


def rows_in(lite):
    keys = lite.most_common(len(lite) + 1).keys
    return dict(zip(keys.tolist(), lite.lookup(keys).tolist(), strict=True))


def test_a_large_batch_gets_each_of_its_keys(tmp_path):
    table, queries = table_of(gaussian(20_000, 4), names(20_000)), gaussian(600, 4)
    assert plain(opened(table, tmp_path).top_k(queries, 100)) == plain(table.top_k(queries, 100))


@pytest.mark.parametrize(
    ("door", "key_dtype", "dtype"),
    [
        ("save", "string", "float32"),
        ("server", "int64", "float16"),
        ("sharded archive", "int64", "bfloat16"),
    ],
)
def test_its_answers_are_the_tables(tmp_path, door, key_dtype, dtype):
    keys = names(60) if key_dtype == "string" else list(range(60))
    a, b, c, d, unknown = *keys[:4], "none" if key_dtype == "string" else 99
    with carls.Server() as server, tables_on("sharded" if "sharded" in door else "local"):
        place = {"service_address": server.address} if door == "server" else {}
        options = {"key_dtype": key_dtype, "dtype": dtype, "name": "t", **place}
        table = table_of(gaussian(60, 4), keys, **options)
        table.tag(keys[::2], "even")
        table.tag(keys[::3], "third")
        count(table, [c, c, d])
        if door == "sharded archive":
            carls.Archive(tmp_path).save(table)
            lite = carls_lite.open(tmp_path)
        else:
            lite = carls_lite.connect(server.address, "t") if place else opened(table, tmp_path)
        for name in ("name", "dim", "key_dtype", "dtype", "padding_key"):
            assert getattr(lite, name) == getattr(table, name)
        assert (len(lite), a in lite, unknown in lite) == (60, True, False)

        queries, ragged = gaussian(2, 4, seed=1) * [[1], [0]], [[a, unknown, None], [b]]
        for method, arguments, keywords in [
            ("lookup", [[[a, unknown], [None, b]], False], {}),
            ("lookup", [pd.Series([unknown, None], dtype=object), True], {}),
            ("lookup", [ragged, False], {}),
            ("lookup", [[], False], {}),
            ("contains", [ragged], {}),
            ("counts", [np.array([c, unknown])], {}),
            ("most_common", [3], {}),
            ("top_k", [queries[0], 70], {}),
            ("top_k", [queries[None], 3], {"similarity": "cosine", "fallback": "popular"}),
            ("top_k", [queries, 60], {"exclude": ragged, "deny": {c}, "recall": 0.9}),
            ("top_k", [queries, 60], {"exclude": [[a, b]], "allow": keys[:9]}),
            ("top_k", [queries, 3], {"exclude": [a, b], "among": [[a, b, c], [b, d]]}),
            ("top_k", [queries, 20], {"with_tags": ["even", "third"]}),
            ("top_k", [queries, 20], {"with_any_tag": [["even"], []], "without_tags": "third"}),
            ("neighbors", [a, 3], {"with_tags": "third"}),
            ("neighbors", [[a, unknown], 3], {"fallback": "popular"}),
            ("neighbors", [ragged, 2], {"similarity": "dot"}),
            ("score", [queries, ragged], {"similarity": "cosine"}),
            ("score", [queries, [a, unknown]], {}),
        ]:
            found, expected = (
                getattr(own, method)(*arguments, **keywords) for own in (lite, table)
            )
            assert plain(found) == plain(expected), (method, keywords)
        for combiner in ("sum", "mean", "sqrtn"):
            pooling = {"combiner": combiner, "weights": [[3, 1, 5], [2]]}
            expected = table.lookup(ragged, False, **pooling)
            np.testing.assert_allclose(lite.lookup(ragged, **pooling), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        *("format1.carls", "format2.carls", "shards1/table.carls", "format5/float16.carls"),
        *("releases/dc93fce/table.carls", "releases/dc93fce/shards/table.carls"),
    ],
)
def test_it_opens_every_format(name):
    assert rows_in(carls_lite.open(FIXTURES / name)) == rows_of(carls.Table.load(FIXTURES / name))


@pytest.mark.parametrize("kind", ["local", "sharded"])
def test_refresh_follows_an_archive_through_changes_removals_and_a_rollback(tmp_path, kind):
    with tables_on(kind):
        table = table_of(gaussian(200, 4), min_count=2, max_size=900)
    tables, archive = {"items": table, "users": carls.Table(2)}, carls.Archive(tmp_path, keep=4)
    archive.save(tables)
    with pytest.raises(ValueError, match="has several: 'items', 'users'"):
        carls_lite.open(tmp_path)
    with pytest.raises(carls_lite.NotFoundError, match=r"'item'\. It has 'items', 'users'"):
        carls_lite.open(tmp_path, "item")
    lite = carls_lite.open(tmp_path, "items")
    for changes in [
        [lambda: table.remove(["k0", "k7"])],
        [lambda: count(table, ["new", "new", "rare"]), lambda: table.tag(["k9"], "red")],
        [lambda: archive.restore(tables, version=2)],
        [lambda: table.assign(names(200), gaussian(200, 4, seed=1))] * 5,
        [],
    ]:
        before = lite.version
        for change in changes:
            change()
            archive.save(tables)
        assert lite.version == before
        assert lite.refresh() == lite.version == archive.versions()[-1]
        assert rows_in(lite) == rows_of(table)
        search = {"inputs": [1, 0, 0, 0], "k": 2, "with_tags": "red"}
        assert plain(lite.top_k(**search)) == plain(table.top_k(**search))


def test_a_refresh_reads_only_the_changes_and_a_damaged_one_changes_nothing(tmp_path):
    table, archive = table_of(gaussian(200, 4)), carls.Archive(tmp_path)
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


def test_it_leaves_the_slots_unread(tmp_path):
    table = carls.Table(64, optimizer=carls.optimizers.adam())
    table.assign(names(1000), gaussian(1000, 64), slots={"v": 7})
    assert opened(table, tmp_path).stats()["bytes"] < table.stats()["bytes"] / 2
    path = tmp_path / "table.carls"
    path.write_bytes(path.read_bytes().replace(np.float32([7] * 64).tobytes(), bytes(256)))
    assert rows_in(carls_lite.open(path)) == rows_of(table)
    with pytest.raises(tf.errors.DataLossError):
        carls.Table.load(path)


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
    table, archive = table_of(gaussian(40_000, 64)), carls.Archive(tmp_path)
    table.tag(names(40_000)[::2], "even")
    archive.save(table)
    lite, queries = carls_lite.open(tmp_path), gaussian(12, 64, seed=1)
    table.assign(["far"], np.zeros([1, 64]))
    archive.save(table)

    def search(q):
        filters = [{}, {"with_tags": "even"}, {"deny": names(2000)}][q % 3]
        return plain(lite.top_k(queries[q], 1 + q, **filters))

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


def test_without_tensorflow_it_searches_serves_and_forks_and_can_import_it_later(tmp_path):
    table = table_of(gaussian(40_000, 64), name="t")
    carls.Archive(tmp_path / "archive").save(table)
    shutil.copy(FIXTURES / "format1.carls", tmp_path)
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
        assert _cli.main(["inspect", "format1.carls"]) == 0
        assert not {"tensorflow", "keras", "carls_ops"} & set(sys.modules)

        import carls_ops
        assert len(carls_ops.Table.load("format1.carls")) == len(carls_lite.open("format1.carls"))
        print(json.dumps(expected))
        """
    found = json.loads(run_python(code=code, cwd=tmp_path).stdout.splitlines()[-1])
    assert found == table.neighbors("k1", 3).keys.numpy().astype(str).tolist()


def test_the_module_runs_the_command_without_tensorflow():
    result = run_python("-X", "importtime", "-m", "carls_ops", "--help", fresh=True)
    assert "neighbors" in result.stdout
    assert "carls_lite._cli" in result.stderr
    assert "tensorflow" not in result.stderr
