"""Looking inside a table: frames, Parquet, the projector and the command line."""

import io
import itertools
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from google.protobuf import text_format
from support import count, rows_of, run_python, table_of
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.projector import ProjectorConfig, projector_plugin
from werkzeug.test import Client

import carls_lite
import carls_ops as carls
from carls_lite import _cli, _progress

one_store = pytest.mark.one_store
KEYS, VECTORS = ["tea", "007", "café"], [[1, 0], [0.5, 0.25], [0, 1]]
ROWS = {key.encode(): vector for key, vector in zip(KEYS, VECTORS, strict=True)}


def drinks():
    table = table_of(VECTORS, KEYS, name="drinks")
    count(table, ["007", "007", "café"])
    return table


def test_in_brackets_repr_and_summary():
    table = drinks()
    assert ("tea" in table, "oil" in table) == (True, False)
    assert table["007"].numpy().tolist() == VECTORS[1]
    assert table[["tea", "café"]].shape == [2, 2]
    for call, kind, text in [
        (lambda: table["oil"], KeyError, "'oil'"),
        (lambda: table[["tea", "oil"]], KeyError, "oil"),
        (lambda: ["tea"] in table, TypeError, "one key"),
        (lambda: list(table), TypeError, "not iterable"),
        (tf.function(lambda: "tea" in table), TypeError, "Use table.contains"),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert repr(table) == "<carls_ops.Table 'drinks', rows=3, dim=2, key_dtype='string'>"
    layer = carls.layers.DynamicEmbedding(table)
    layer(["tea"])
    assert layer.count_params() == 6 + 1  # The values, and the anchor.


def test_frames_join_with_a_users_own():
    table = drinks()
    frame = pd.DataFrame({"key": KEYS}).merge(table.to_pandas())
    assert list(frame) == ["key", "count", "vector"]
    assert (frame["count"].tolist(), np.stack(frame["vector"]).tolist()) == ([0, 2, 1], VECTORS)
    found = table.top_k([[1, 0], [0, 1]], 3, among=[["tea", "007"], ["café"]])
    assert found.to_pandas(tf.constant(["ada", "bo"])).to_dict("list") == {
        "query": ["ada", "ada", "bo"],
        "rank": [1, 2, 1],
        "key": ["tea", "007", "café"],
        "score": [1, 0.5, 1],
    }
    assert table.neighbors([["oil"], ["tea", "007"]], 1).to_pandas()["query"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="index has 1 labels, but there are 2"):
        found.to_pandas(["ada"])
    table.add([b"\xff"])
    with pytest.raises(ValueError, match=r"b'\\xff' is not UTF-8. Pass as_bytes=True"):
        table.to_pandas()
    assert set(table.to_pandas(as_bytes=True)["key"]) == {*ROWS, b"\xff"}


@pytest.mark.parametrize(
    ("keys", "key_dtype"),
    [(KEYS, "string"), ([b"\xff", b"a"], "string"), ([-5, 2**62], "int64"), ([], "int64")],
)
def test_parquet_comes_back(tmp_path, keys, key_dtype):
    table = carls.Table(2, key_dtype=key_dtype)
    table.assign(keys, VECTORS[: len(keys)], counts=3)
    table.save_parquet(path := tmp_path / "rows.parquet", as_bytes=b"a" in keys)
    assert sorted(pd.read_parquet(path)["key"]) == sorted(keys)
    loaded = carls.Table.load_parquet(path, max_size=90)
    assert (loaded.key_dtype, rows_of(loaded)) == (key_dtype, rows_of(table))
    assert loaded.counts(keys).numpy().tolist() == [3] * len(keys)


@one_store
def test_parquet_loads_as_others_write_it(tmp_path):
    columns = {"id": KEYS, "v": [list(map(float, row)) for row in VECTORS]}
    pd.DataFrame(columns, index=[5, 3, 9]).astype({"id": "category"}).to_parquet(
        tmp_path / "pandas"
    )
    pd.DataFrame(columns).set_index("id").to_parquet(tmp_path / "indexed")
    pl.DataFrame(columns).write_parquet(tmp_path / "polars")
    pl.DataFrame(columns).cast({"v": pl.Array(pl.Float32, 2)}).write_parquet(tmp_path / "array")
    (spark := tmp_path / "spark/day=1").mkdir(parents=True)
    for part, rows in enumerate([slice(0), slice(2), slice(2, 3)]):
        pq.write_table(
            pa.table(columns)[rows], spark / f"part-{part}.snappy.parquet", flavor="spark"
        )
        (spark / f".part-{part}.snappy.parquet.crc").write_bytes(b"crc")
    (spark.parent / "_SUCCESS").touch()
    for path in tmp_path.iterdir():
        assert rows_of(carls.Table.load_parquet(path, key="id", vector="v")) == ROWS, path


@one_store
def test_a_fault_of_a_parquet_file_is_named(tmp_path):
    path = tmp_path / "rows.parquet"
    for changes, text in [
        ({"key": ["a", "a"]}, "the key b'a' more than once"),
        ({"key": ["a", None]}, "row 2: 'key' is missing"),
        ({"key": ["a", ""]}, "row 2: the key b'' is the table's padding key"),
        ({"key": [1.0, 2.0]}, "'key' holds double"),
        ({"vector": [[1.0], None]}, "row 2: 'vector' is missing"),
        ({"vector": [[1.0], [1.0, 2.0]]}, "row 2: its vector has 2 values, not 1"),
        ({"vector": [[], [1.0]]}, "row 1: its vector has 0 values"),
        ({"vector": [[1.0], [None]]}, "row 2: a value is missing"),
        ({"vector": [[1.0], [1e300]]}, "row 2: .* not finite in float32"),
        ({"vector": ["1", "2"]}, "'vector' holds string"),
        ({"count": [1, -1]}, "row 2: its count is negative"),
    ]:
        pq.write_table(pa.table({"key": ["a", "b"], "vector": [[1.0], [2.0]], **changes}), path)
        with pytest.raises(ValueError, match=text):
            carls.Table.load_parquet(path)
    with pytest.raises(ValueError, match=r"key is 'id', .* the columns \['key', 'vector', 'count'"):
        carls.Table.load_parquet(path, key="id")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is damaged, or is not Parquet"):
        carls.Table.load_parquet(path)


def test_the_projector_reads_the_most_counted_keys_of_each_table(tmp_path):
    table, other = drinks(), table_of([[1], [2]], ["a\tb\n", b"\xff"], name='"é/')
    for own in (table, other, table):
        own.save_projector(tmp_path, most=2)
    config = text_format.Parse((tmp_path / "projector_config.pbtxt").read_text(), ProjectorConfig())
    assert [entry.tensor_name for entry in config.embeddings] == ["drinks", '"é/']
    vectors = projector_plugin._read_tensor_tsv_file(
        str(tmp_path / config.embeddings[0].tensor_path)
    )
    assert vectors.tolist() == VECTORS[1:]
    assert [(tmp_path / entry.metadata_path).read_text() for entry in config.embeddings] == [
        "key\tcount\n007\t2\ncafé\t1\n",
        "key\tcount\na\\tb\\n\t0\n\\xff\t0\n",
    ]


@one_store
@pytest.mark.parametrize("reads_config_again", [False, True])
def test_a_running_tensorboard_labels_points_rightly_after_a_second_save(
    tmp_path, reads_config_again
):
    runs = []
    provider = types.SimpleNamespace(list_runs=lambda *_, **__: runs)
    plugin = projector_plugin.ProjectorPlugin(
        TBContext(logdir=str(tmp_path), data_provider=provider)
    )

    def get(route, **query):
        app = plugin.get_plugin_apps()[route]
        return Client(app).get(query_string={"run": ".", **query})

    def shown():
        (name,) = (entry["tensorName"] for entry in get("/info").json["embeddings"])
        keys = [line.split("\t")[0] for line in get("/metadata", name=name).text.splitlines()[1:]]
        points = np.frombuffer(get("/tensor", name=name).data, np.float32).reshape(-1, 2)
        return list(zip(keys, points.tolist(), strict=True))

    table, (tea, agent, cafe) = drinks(), zip(KEYS, VECTORS, strict=True)
    table.save_projector(tmp_path)
    assert shown() == [agent, cafe, tea]
    count(table, ["tea"] * 3)
    table.save_projector(tmp_path)
    if reads_config_again:
        runs.append(types.SimpleNamespace(run_name="train"))
    assert shown() == ([tea, agent, cafe] if reads_config_again else [agent, cafe, tea])
    showing = shown()
    for _ in range(3):
        count(table, ["café"] * 3)
        table.save_projector(tmp_path)
        (entry,) = get("/info").json["embeddings"]
        assert get("/metadata", name=entry["tensorName"]).status_code == 400 or shown() == showing
        assert len(list(tmp_path.glob("*.tsv"))) == 4
    runs.append(types.SimpleNamespace(run_name="validation"))
    assert shown() == [cafe, tea, agent]


def test_frames_and_files_hold_one_instant_beside_a_writer(tmp_path):
    """Each write gives a key a count that equals its value."""
    table, keys, stop = carls.Table(1, key_dtype="int64"), np.arange(60), threading.Event()
    table.assign(keys, np.ones([60, 1]), counts=1)

    def write():
        for value in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(2)):
            table.remove(keys[value % 2 :: 2])
            table.assign(keys, np.full([60, 1], value), counts=value)

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            for turn in range(15):
                table.save_parquet(tmp_path / "rows")
                for frame in (table.to_pandas(), pd.read_parquet(tmp_path / "rows")):
                    assert np.concatenate(frame["vector"]).tolist() == frame["count"].tolist()
                table.save_projector(logs := tmp_path / str(turn))
                labels = pd.read_csv(next(logs.glob("*.keys.tsv")), sep="\t")
                points = np.loadtxt(next(logs.glob("*.vectors.tsv")))
                assert points.tolist() == labels["count"].tolist()
        finally:
            stop.set()
        writer.result()


@one_store
def test_a_limit_reads_the_first_vectors(tmp_path):
    (tmp_path / "words").write_text("3 1\na 1\nb 2\nc bad\n")
    assert rows_of(carls.Table.load_word2vec(tmp_path / "words", limit=2)) == {b"a": [1], b"b": [2]}
    (tmp_path / "words").write_text("3 1\na 1\n")
    with pytest.raises(ValueError, match="promises 3"):
        carls.Table.load_word2vec(tmp_path / "words", limit=2)


@one_store
def test_the_command_converts_and_lists_neighbors(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    drinks().save("first")
    files = ["first", "a.parquet", "b.bin.gz", "c.TXT", "d.carls"]
    for source, target in itertools.pairwise(files):
        assert _cli.main(["convert", source, target]) == 0
    assert rows_of(carls.Table.load("d.carls")) == ROWS
    capsys.readouterr()
    with carls.Server() as server:
        carls.Table.load("first", service_address=server.address)
        for place in ("d.carls", server.address):
            assert _cli.main(["neighbors", place, "tea"]) == 0
            assert capsys.readouterr().out == "007\t0.894427\ncafé\t0.000000\n"
    table_of(VECTORS, [1, -2, 3], key_dtype="int64").save("ids")
    assert _cli.main(["neighbors", "ids", "1", "-k", "1"]) == 0
    assert capsys.readouterr().out == "-2\t0.894427\n"
    for arguments, text in [
        (["neighbors", "first", "oil"], "no key 'oil'"),
        (["neighbors", "ids", "tea"], "has int64 keys"),
        (["convert", "first", "rows.csv"], "must end in"),
        (["convert", "absent.carls", "a.txt"], "absent.carls"),
    ]:
        assert _cli.main(arguments) == 1
        assert text in capsys.readouterr().err


@one_store
@pytest.mark.parametrize("on_terminal", [True, False])
def test_long_work_shows_progress_only_on_a_terminal(tmp_path, monkeypatch, on_terminal):
    table, stream = drinks(), io.StringIO()
    stream.isatty = lambda: on_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 0)
    table.save(tmp_path / "a")
    carls_lite.open(tmp_path / "a")
    table.save_parquet(tmp_path / "b")
    for title in (f"Saving {tmp_path}/a", f"Loading {tmp_path}/a", f"Saving {tmp_path}/b: 100%"):
        assert (title in stream.getvalue()) == on_terminal


@one_store
@pytest.mark.parametrize("kind", ["writes only", "closed", "none"])
def test_any_standard_error_will_do(tmp_path, monkeypatch, kind):
    (closed := io.StringIO()).close()
    streams = {"writes only": types.SimpleNamespace(write=len), "closed": closed, "none": None}
    monkeypatch.setattr(sys, "stderr", streams[kind])
    monkeypatch.setattr(_progress, "QUIET_SECONDS", 0)
    table = drinks()
    table.save(f"{tmp_path}/a")
    table.save_parquet(f"{tmp_path}/b")
    table.save_word2vec(f"{tmp_path}/c")
    assert carls.evaluate(table, [[1, 0]], ["tea"])["recall_at_10"] == 1
    carls.Archive(f"{tmp_path}/d").save(table)
    assert len(carls_lite.open(f"{tmp_path}/a")) == len(carls_lite.open(f"{tmp_path}/d")) == 3
    loads = carls.Table.load, carls.Table.load_parquet, carls.Table.load_word2vec
    for load, name in zip(loads, "abc", strict=True):
        assert rows_of(load(f"{tmp_path}/{name}")) == ROWS
    assert carls.evaluate(table, [[1, 0]], ["tea"], k=1)["recall_at_1"] == 1


@one_store
def test_progress_leaves_the_start_method_open_and_no_thread_behind(tmp_path):
    code = """
        import multiprocessing, sys, threading, carls_ops as carls
        multiprocessing.set_start_method(None, force=True)  # This process is a child itself.
        for on_terminal in (False, True):
            sys.stderr.isatty = lambda: on_terminal
            carls.Table.load_word2vec(sys.argv[1]).save(sys.argv[1] + ".carls")
        multiprocessing.set_start_method("spawn")
        assert threading.active_count() == 1, threading.enumerate()
        """
    drinks().save_word2vec(tmp_path / "a")
    run_python(tmp_path / "a", code=code)
