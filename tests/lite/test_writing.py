"""A light table can be filled, searched and saved with NumPy alone."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import carls_lite

pytestmark = pytest.mark.one_store


def drinks(**options):
    table = carls_lite.Table(2, **options)
    table.assign(["tea", "mate", "soap"], [[3, 0], [2, 1], [1, 2]], counts=[5, 7, 1])
    table.tag(["tea", "mate"], [["hot", "dry"], ["hot"]])
    return table


def contents(table):
    keys, values = table.to_numpy()
    tags = [own.tolist() for own in table.tags(keys)]
    return list(zip(keys.tolist(), values.tolist(), table.counts(keys).tolist(), tags, strict=True))


def test_a_new_table_is_empty_and_has_the_defaults():
    table, ids = carls_lite.Table(3), carls_lite.Table(1, key_dtype="int64", name="ids")
    assert (table.dim, table.key_dtype, table.dtype) == (3, "string", "float32")
    assert (table.padding_key, ids.padding_key, ids.name) == (b"", -1, "ids")
    assert table.name != carls_lite.Table(3).name
    assert (len(table), table.version, table.refresh()) == (0, None, None)
    assert [part.shape for part in table.to_numpy()] == [(0,), (0, 3)]
    assert ids.to_numpy()[0].dtype == np.int64
    assert table.top_k([1, 2, 3], 1).keys.tolist() == [b""]


def test_a_search_sees_each_write():
    table = drinks()
    assert table.top_k([1, 0], 3, with_tags="hot").keys.tolist() == [b"tea", b"mate", b""]
    assert table.top_k([0, 0], 1).keys.tolist() == [b"mate"]
    table.untag("tea", "hot")
    assert table.tag(["soap", "none"], "hot") == 1
    table.assign(["soap", "soap", ""], [[0, 0], [9, 9], [4, 4]])
    assert table.top_k([1, 0], 3, with_tags="hot").keys.tolist() == [b"soap", b"mate", b""]
    table.remove(["mate", "none"])
    table.untag(["soap"])
    assert contents(table) == [(b"tea", [3, 0], 5, [b"dry"]), (b"soap", [9, 9], 1, [])]


def test_keys_may_be_scalar_empty_or_ragged():
    table, ragged = drinks(), [["tea", "mate"], [], ["soap"]]
    assert table.tags("tea").tolist() == [b"dry", b"hot"]
    assert table.tags([["tea"], ["soap"]]).shape == (2, 1)
    table.assign([], [], counts=[])
    table.remove([])
    copy = carls_lite.Table(2)
    copy.assign(ragged, table.lookup(ragged), table.counts(ragged))
    copy.tag(ragged, table.tags(ragged))
    assert contents(copy) == contents(table)
    copy.assign("jam", [4, 5], counts=9)
    copy.tag([["jam"], ["soap", "none"]], [["sweet"], ["wet", "gone"]])
    assert contents(copy)[2:] == [(b"soap", [1, 2], 1, [b"wet"]), (b"jam", [4, 5], 9, [b"sweet"])]


def test_a_result_outlives_its_table_and_is_the_callers_to_change():
    table = drinks()
    rows, values = table["tea"], table.to_numpy()[1]
    values += 1
    assert table["tea"].tolist() == [3, 0]
    del table
    assert (rows.tolist(), values[0].tolist()) == ([3, 0], [4, 1])


@pytest.mark.parametrize(
    ("options", "keys", "stored"),
    [
        ({"padding_key": "-"}, [b"", b"\xff", b"-"], np.float32(0.1)),
        ({"key_dtype": "int64", "dtype": "float16"}, [2**62, -7, -1], np.float16(0.1)),
        ({"key_dtype": "int64", "dtype": "bfloat16", "padding_key": 0}, [-1, 5, 0], 205 / 2048),
    ],
)
def test_a_save_opens_with_its_options_and_rows(tmp_path, options, keys, stored):
    table = carls_lite.Table(1, name="items", **options)
    table.assign(keys, [[0.1]] * 3, counts=4)
    table.tag(keys[1], ["b", "a"])
    table.save(tmp_path / "new/first.carls")
    carls_lite.open(tmp_path / "new/first.carls").save(tmp_path / "second.carls")
    opened = carls_lite.open(tmp_path / "second.carls")
    for name in ("name", "dim", "key_dtype", "dtype", "padding_key"):
        assert getattr(opened, name) == getattr(table, name)
    row = [float(stored)]
    assert contents(opened) == [(keys[0], row, 4, []), (keys[1], row, 4, [b"a", b"b"])]


def test_an_opened_table_refuses_writes(tmp_path):
    drinks(name="drinks").save(tmp_path / "drinks.carls")
    opened = carls_lite.open(tmp_path / "drinks.carls")
    for write in [
        lambda: opened.assign("jam", [1, 1]),
        lambda: opened.remove("tea"),
        lambda: opened.tag("tea", "new"),
        lambda: opened.untag("tea"),
    ]:
        with pytest.raises(carls_lite.Error, match='"drinks" is read-only') as raised:
            write()
        assert raised.value.code == "FAILED_PRECONDITION"
    assert contents(opened) == contents(drinks())


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda t: carls_lite.Table(0), ValueError, "dim is 0"),
        (lambda t: carls_lite.Table(2.0), TypeError, "dim is 2.0"),
        (lambda t: carls_lite.Table(2, name=""), ValueError, "name is ''"),
        (lambda t: carls_lite.Table(2, key_dtype="int32"), ValueError, "key_dtype is 'int32'"),
        (lambda t: carls_lite.Table(2, dtype="int8"), ValueError, "dtype is 'int8'"),
        (lambda t: carls_lite.Table(2, padding_key=0), TypeError, "padding_key is 0"),
        (lambda t: carls_lite.Table(2, padding_key="x" * 65537), ValueError, "is 65537"),
        (lambda t: carls_lite.Table(2, key_dtype="int64", padding_key=""), TypeError, "is ''"),
        (lambda t: carls_lite.Table(1, dtype="float16").assign("a", [1e6]), ValueError, "float16"),
        (lambda t: t.assign(["a", 7], np.ones([2, 2])), TypeError, "One of keys is 7"),
        (lambda t: t.assign(["a"], []), ValueError, "values has shape"),
        (lambda t: t.assign(["a"], [["x", "y"]]), TypeError, "values is"),
        (lambda t: t.assign(["a"], np.full([1, 2], 1e300)), ValueError, "values holds inf"),
        (lambda t: t.assign(["a"], [[1, 2]], 1.5), TypeError, "counts is 1.5"),
        (lambda t: t.assign(["a"], [[1, 2]], [True]), TypeError, "counts is"),
        (lambda t: t.assign(["a"], [[1, 2]], [[1], []]), TypeError, "counts is"),
        (lambda t: t.assign(["a"], [[1, 2]], 2**63), ValueError, f"counts is {2**63}"),
        (lambda t: t.assign(["a"], [[1, 2]], -1), ValueError, "counts is -1"),
        (lambda t: t.assign(["a"], [[1, 2]], []), ValueError, "counts has shape"),
        (lambda t: t.remove(None), TypeError, "keys is None"),
        (lambda t: t.tag(["tea"], None), TypeError, "tags is None"),
        (lambda t: t.tag(["tea"], [1]), TypeError, "One of tags is 1"),
        (lambda t: t.untag(["tea", "mate"], ["hot"] * 3), ValueError, "tags has shape"),
        (lambda t: t.top_k([1, 0], 1, with_tag="hot"), TypeError, r"top_k\(\).*'with_tag'"),
        (lambda t: t.neighbors("tea", 1, own=None), TypeError, r"neighbors\(\).*'own'"),
        (lambda t: t.save(""), ValueError, "path is ''"),
        (lambda t: t.save(f"{__file__}/below"), carls_lite.Error, "test_writing.py"),
    ],
)
def test_a_bad_call_names_its_cause_and_changes_nothing(call, error, text):
    table = drinks()
    with pytest.raises(error, match=text):
        call(table)
    assert contents(table) == contents(drinks())


def test_a_thread_sees_all_of_anothers_write_or_none():
    table, keys = carls_lite.Table(4, key_dtype="int64"), np.arange(3000)

    def work(number):
        table.assign(keys, np.full([3000, 4], number))
        return len(np.unique(table.lookup(keys))), len(np.unique(table.to_numpy()[1]))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(60))) == {(1, 1)}


def test_it_imports_neither_protobuf_nor_tensorflow(tmp_path):
    code = """if True:
        import sys, carls_lite
        table = carls_lite.Table(2)
        table.assign("tea", [1, 0])
        table.save(sys.argv[1])
        assert carls_lite.open(sys.argv[1]).top_k([1, 0], 1).keys.tolist() == [b"tea"]
        assert not {"google.protobuf", "tensorflow", "carls_ops"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "tea.carls"], check=True)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_table_is_not_copied_or_pickled(duplicate):
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        duplicate(carls_lite.Table(1))
