"""Parquet and text as other programs write them, and what must not be taken for rows."""

import decimal
import io
import pickle
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gensim.models.fasttext import FastText, save_facebook_model
from support import gaussian, rows_of, table_of

import carls_ops as carls

pytestmark = pytest.mark.one_store
VECTORS = [[1.0, 0.0], [0.5, 0.25]]
ROWS = {b"a": VECTORS[0], b"b": VECTORS[1]}
SPARK_VECTOR = pa.struct(
    {
        "type": "int8",
        "size": "int32",
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def written(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"key": ["a", "b"], "vector": VECTORS, **columns}), path)
    return path


def loaded(path, **options):
    return rows_of(carls.Table.load_parquet(path, **options))


def test_no_flipped_bit_in_our_parquet_file_changes_a_row_or_a_count(tmp_path):
    def contents():
        table = carls.Table.load_parquet(path)
        return rows_of(table), table.counts(["a", "b"]).numpy().tolist()

    table = carls.Table(2)
    table.assign(["a", "b"], gaussian(2, 2), counts=[3, 5])
    table.save_parquet(path := tmp_path / "rows.parquet")
    whole, expected = path.read_bytes(), contents()
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        try:
            found = contents()
        except ValueError as error:
            found = str(error)
        assert found == expected or str(path) in found, place


def test_a_footer_that_has_lost_its_count_of_rows_names_the_file(tmp_path):
    table_of(VECTORS).save_parquet(path := tmp_path / "rows.parquet")
    # In Thrift: the number of rows, 2, and then the list of row groups.
    start, found, end = path.read_bytes().rpartition(b"\x16\x04\x19\x1c")
    assert found
    path.write_bytes(start + b"\x16\x00\x19\x1c" + end)
    with pytest.raises(ValueError, match=r"rows\.parquet is damaged: it has 2 of 0 rows"):
        carls.Table.load_parquet(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [("carls_ops", text) for text in ('{"int64": -', "7", '{"int64": "-1"}', b"\xff")]
    + [("pandas", text) for text in ("{", "7", '{"index_columns": [{"name": "key"}]}')],
)
def test_damaged_metadata_names_the_file(tmp_path, name, text):
    columns = {"key" if name == "carls_ops" else "other": [1, 2], "vector": VECTORS}
    pq.write_table(pa.table(columns, metadata={name: text}), tmp_path / "rows.parquet")
    with pytest.raises(ValueError, match=r"rows\.parquet has damaged metadata"):
        carls.Table.load_parquet(tmp_path / "rows.parquet")


@pytest.mark.parametrize(
    ("kind", "mark", "data"),
    [
        ("Delta Lake", "_delta_log/00000000000000000000.json", "day=1"),
        ("Iceberg", "metadata/00001-9c2d.metadata.json", "data/day=1"),
        ("Hudi", ".hoodie/hoodie.properties", "day=1"),
        ("Paimon", "snapshot/LATEST", "day=1/bucket-0"),
        ("Spark streaming", "_spark_metadata/0", "day=1"),
    ],
)
def test_a_folder_whose_log_says_which_files_count_is_refused(tmp_path, kind, mark, data):
    root = tmp_path / "lake/items"
    part = written(root / data / "part-0.parquet")
    (root / mark).parent.mkdir()
    (root / mark).write_text("{}")
    for folder in (root, root.parent, part.parent, f"{part.parent}/"):
        with pytest.raises(ValueError, match=f"{root} is an? {kind} table"):
            loaded(folder)
    assert loaded(part) == ROWS


def test_other_files_in_a_folder_are_passed_over_but_no_damaged_part(tmp_path):
    part = written(tmp_path / "data/000000_0")
    for name in ("README.md", "LICENSE", "metadata/info.json", "data_$folder$"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("" if "$" in name else "Vectors of drinks.")
    assert loaded(tmp_path) == ROWS
    whole = part.read_bytes()
    for name, data in [("1", whole[:-9]), ("2", bytes(64) + whole[64:]), ("3.parquet", b"")]:
        (tmp_path / name).write_bytes(data)
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            loaded(tmp_path)
        (tmp_path / name).unlink()


@pytest.mark.parametrize("keys", [range(20_000), range(70, 10, -20)])
def test_a_range_index_of_pandas_gives_the_keys(tmp_path, keys):
    vectors = [[float(key)] for key in keys]
    frame = pd.DataFrame({"vector": vectors}, pd.RangeIndex.from_range(keys, name="key"))
    frame.to_parquet(path := tmp_path / "rows.parquet")
    assert pq.read_schema(path).names == ["vector"]
    assert loaded(path) == dict(zip(keys, vectors, strict=True))
    # A slice keeps the description of the whole index.
    pq.write_table(pq.read_table(path)[1:], path)
    with pytest.raises(ValueError, match="key is 'key', but"):
        loaded(path)


def test_uuids_are_keys_as_they_are_printed(tmp_path):
    ids = [uuid.UUID(int=7), uuid.UUID(int=2**127)]
    path = written(tmp_path / "a", key=pa.array([own.bytes for own in ids], pa.uuid()))
    expected = {str(own).encode(): row for own, row in zip(ids, VECTORS, strict=True)}
    assert loaded(path) == expected
    pq.write_table(pq.read_table(path), path, store_schema=False)  # As DuckDB and Spark write.
    assert loaded(path) == expected


@pytest.mark.parametrize("kind", [pa.decimal128(20, 0), pa.decimal128(38, 10)], ids=str)
def test_whole_decimals_are_integer_keys(tmp_path, kind):
    def load(*keys):
        return loaded(written(tmp_path / "a", key=pa.array(map(decimal.Decimal, keys), kind)))

    assert load(-5, 2**53 + 1) == {-5: VECTORS[0], 2**53 + 1: VECTORS[1]}
    assert list(load(-5, 2**63 + 1)) == [-5, 1 - 2**63]  # An unsigned id keeps its bits.
    for bad in [2**64, *["1.5"] * bool(kind.scale)]:
        with pytest.raises(ValueError, match=f"row 2: the key {bad}.* is no integer of 64 bits"):
            load(1, bad)


def tensors(*shape):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.reshape(VECTORS, [2, *shape]))


def spark_vectors(**second):
    sparse = {"type": 0, "size": 2, "indices": [0], "values": [1.0]}
    return pa.array([sparse, {"type": 1, "values": VECTORS[1], **second}], SPARK_VECTOR)


@pytest.mark.parametrize(
    "vectors",
    [
        tensors(2),
        tensors(1, 2),
        spark_vectors(),
        spark_vectors(type=0, size=2, indices=[0, 1]),
        pa.array([list(map(decimal.Decimal, row)) for row in VECTORS]),
    ],
    ids=["tensor", "tensor of one row", "spark", "spark sparse", "decimal"],
)
def test_vectors_load_in_each_type_that_holds_them(tmp_path, vectors):
    assert loaded(written(tmp_path / "a", vector=vectors)) == ROWS


@pytest.mark.parametrize(
    ("vectors", "text"),
    [
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones([2, 2, 2])), "must hold lists"),
        (spark_vectors(values=[1.0]), "row 2: its vector has 1 values, not 2"),
        (spark_vectors(values=[1.0, None]), "row 2: a value is missing"),
        (spark_vectors(values=None), "row 2: its vector has 0 values"),
        (spark_vectors(type=0, size=2**31 - 1, indices=[0, 1]), "row 2: .* 2147483647 values"),
        (spark_vectors(type=0, size=2, indices=[0]), "row 2: .* indices"),
        (spark_vectors(type=0, size=2, indices=[0, 2]), "row 2: .* indices"),
        (spark_vectors(type=0, size=2, indices=[-1, 0]), "row 2: .* indices"),
        (spark_vectors(type=0, size=2, indices=[1, 1]), "row 2: .* indices"),
    ],
)
def test_a_fault_of_such_vectors_is_named(tmp_path, vectors, text):
    with pytest.raises(ValueError, match=text):
        loaded(written(tmp_path / "a", vector=vectors))


@pytest.mark.parametrize(("keys", "padding"), [([-1, 5], 0), ([b"", b"a"], b"\xff<pad>")])
def test_our_parquet_file_keeps_the_padding_key(tmp_path, keys, padding):
    key_dtype = "int64" if padding == 0 else "string"
    table = table_of(VECTORS, keys, key_dtype=key_dtype, padding_key=padding)
    table.save_parquet(path := tmp_path / "a")
    back = carls.Table.load_parquet(path)
    assert (rows_of(back), back.padding_key) == (rows_of(table), padding)
    other = 9 if padding == 0 else b"9"
    assert carls.Table.load_parquet(path, padding_key=other).padding_key == other
    with pytest.raises(ValueError, match=r"padding key\. Pass another as padding_key"):
        loaded(written(path, key=keys))


@pytest.mark.parametrize("second", [{"key": ["b", "c"]}, {"key": ["c", "d"], "count": [1, -1]}])
def test_a_faulty_folder_changes_no_row_on_a_server(tmp_path, second):
    written(tmp_path / "0.parquet")
    written(tmp_path / "1.parquet", **second)
    with carls.Server() as server:
        place = {"name": "t", "service_address": server.address}
        table = table_of([[7, 7]], ["a"], **place)
        with pytest.raises(ValueError, match=r"more than once|negative"):
            loaded(tmp_path, **place)
        assert rows_of(table) == {b"a": [7, 7]}
        assert loaded(tmp_path / "0.parquet", **place) == ROWS


@pytest.mark.parametrize("sep", [" ", "\t"], ids=["space", "tab"])
@pytest.mark.parametrize("dim", [1, 2, 3, 12])
@pytest.mark.parametrize("label", ["word", None])
def test_the_header_of_pandas_is_no_row(tmp_path, sep, dim, label):
    keys, values = ["tea", "new york", 'a "b"', "7", "word"], gaussian(5, dim)
    pd.DataFrame(values, pd.Index(keys, name=label)).to_csv(path := tmp_path / "a", sep=sep)
    assert rows_of(carls.Table.load_word2vec(path)) == rows_of(table_of(values, keys))


@pytest.mark.parametrize("header", ["movie 0 1 2", "item dim_0 dim_1 dim_2", "id V1 V2 V3"])
def test_other_numbered_columns_are_a_header_too(tmp_path, header):
    (path := tmp_path / "a").write_text(f"{header}\n7 0.5 1.5 2.0\n")
    assert rows_of(carls.Table.load_word2vec(path, key_dtype="int64")) == {7: [0.5, 1.5, 2]}


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("label", "rows"), [(0, 2), (None, 2), ("word", 1), ("item", 2), ("movie_id", 2), ("film", 10)]
)
def test_columns_may_count_from_0_or_1_under_any_label(tmp_path, dim, first, label, rows):
    keys, values = [f"k{row}" for row in range(rows)], gaussian(rows, dim)
    frame = pd.DataFrame(values, pd.Index(keys, name=label), range(first, first + dim))
    frame.to_csv(path := tmp_path / "a", sep=" ")
    assert rows_of(carls.Table.load_word2vec(path)) == rows_of(table_of(values, keys))


@pytest.mark.parametrize(
    "text",
    [
        *("a 0 1 2\nb 3 4 5", "a 0 1\nb 0.5 0.25", "a 0\nb 0.5", "a 0 1 2"),
        *("a 1 2 3\nb 4 5 6", "a 1 2\nb 0.5 0.25", "1 2\na 0.5 0.25"),
    ],
)
def test_a_first_row_that_only_happens_to_count_is_kept(tmp_path, text):
    (path := tmp_path / "a").write_text(text)
    assert "a" in carls.Table.load_word2vec(path)


def test_a_frame_with_two_columns_before_its_values_is_refused(tmp_path):
    frame = pd.DataFrame(gaussian(2, 3))
    frame.insert(0, "word", ["tea", "jam"])
    frame.to_csv(path := tmp_path / "a", sep=" ")
    with pytest.raises(ValueError, match=r"line 2: .* 2 columns before .* index=False"):
        carls.Table.load_word2vec(path)


def test_a_file_of_another_kind_is_called_by_its_name(tmp_path):
    model = FastText([["tea", "jam"]], vector_size=4, min_count=1, bucket=8, workers=1)
    save_facebook_model(model, fast := io.BytesIO())
    np.save(array := io.BytesIO(), gaussian(2, 2))
    table_of(VECTORS).save(tmp_path / "save")
    for data, text in [
        (fast.getvalue(), r"a model of fastText.*\.vec"),
        (pickle.dumps(model.wv), "a pickle.*save_word2vec_format"),
        (array.getvalue(), "an array of NumPy"),
        (written(tmp_path / "a").read_bytes(), "Parquet.*load_parquet"),
        ((tmp_path / "save").read_bytes(), r"a saved table.*Table\.load"),
    ]:
        (tmp_path / "vectors.bin").write_bytes(data)
        with pytest.raises(ValueError, match=f"vectors.bin is {text}"):
            carls.Table.load_word2vec(tmp_path / "vectors.bin")
