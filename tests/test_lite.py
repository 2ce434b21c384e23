"""carls_lite gives a table's answers, without TensorFlow."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from lite.helpers import opened, rows_in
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


def test_it_leaves_the_slots_unread(tmp_path):
    table = carls.Table(64, optimizer=carls.optimizers.adam())
    table.assign(names(1000), gaussian(1000, 64), slots={"v": 7})
    assert opened(table, tmp_path).stats()["bytes"] < table.stats()["bytes"] / 2
    path = tmp_path / "table.carls"
    path.write_bytes(path.read_bytes().replace(np.float32([7] * 64).tobytes(), bytes(256)))
    assert rows_in(carls_lite.open(path)) == rows_of(table)
    with pytest.raises(tf.errors.DataLossError):
        carls.Table.load(path)


def test_the_module_runs_the_command_without_tensorflow():
    result = run_python("-X", "importtime", "-m", "carls_ops", "--help", fresh=True)
    assert "neighbors" in result.stdout
    assert "carls_lite._cli" in result.stderr
    assert "tensorflow" not in result.stderr


def test_tensorflow_can_be_imported_after_a_light_server_has_run():
    code = """
        import sys, carls_lite
        from carls_lite._server import Server

        lite = carls_lite.open(sys.argv[1])
        Server(http_port=0).stop()
        assert "tensorflow" not in sys.modules

        import carls_ops
        assert len(carls_ops.Table.load(sys.argv[1])) == len(lite)
        """
    run_python(FIXTURES / "format1.carls", code=code, fresh=True)
