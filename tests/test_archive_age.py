"""An archive stays readable through many saves and through damage, and says if it is not."""

import contextlib
import os
import resource

import pytest
import tensorflow as tf
from changes import DIM, fill, keys_of
from support import rows_of, saved_bytes, table_of, unsharded

import carls_lite
import carls_ops as carls
from carls_lite._archive import writing

one_store = pytest.mark.one_store


def new(**options):
    return carls.Table(DIM, name="t", seed=1, **options)


def files_of(archive):
    return archive._directory.read(archive.versions()[-1]).files()


@contextlib.contextmanager
def room_for_files(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@unsharded
def test_a_chain_longer_than_the_limit_on_open_files_opens_and_is_bounded(tmp_path, monkeypatch):
    archive, table, copy = carls.Archive(tmp_path), fill(new()), new()
    for number in range(40):
        table.remove(keys_of([number]))
        archive.save(table)
    assert len(files_of(archive)) == 40
    with room_for_files(16):
        archive.restore(copy)
        assert len(carls_lite.open(tmp_path)) == 960
    assert saved_bytes(copy) == saved_bytes(table)

    monkeypatch.setattr(writing, "LONGEST_CHAIN", 3)
    for number, length in enumerate([1, 2, 3, 1]):
        table.add([f"new {number}"])
        archive.save(table)
        assert len(files_of(archive)) == length


def test_an_unchanged_table_adds_no_file_and_any_change_does(tmp_path):
    archive, table, copy = carls.Archive(tmp_path), fill(new(min_count=2)), new(min_count=2)
    for change in [
        lambda: None,
        lambda: table.remove(table.to_tensors()[0][-1:]),
        lambda: table.set_clock(7),
        lambda: table.set_learning_rate(0.5),
        lambda: table.tag(keys_of([1]), "new"),
    ]:
        change()
        archive.save(table)
        before = set(tmp_path.glob("*.carls"))
        archive.save(table)
        assert set(tmp_path.glob("*.carls")) == before
        archive.restore(copy)
        assert saved_bytes(copy) == saved_bytes(table)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"dtype": "float16"}, "has the value"), ({"padding_key": "k0"}, "padding")],
)
def test_if_a_later_table_cannot_hold_its_rows_no_table_is_restored(tmp_path, options, error):
    archive = carls.Archive(tmp_path)
    archive.save({"a": table_of([[1, 2]]), "b": table_of([[1e6, 2]])})
    tables = {"a": table_of([[3, 4]], ["own"]), "b": carls.Table(2, **options)}
    with pytest.raises(tf.errors.InvalidArgumentError, match=error):
        archive.restore(tables)
    assert [rows_of(table) for table in tables.values()] == [{b"own": [3, 4]}, {}]


@one_store
def test_an_error_about_dim_does_not_advise_leaving_the_state_out(tmp_path):
    (archive := carls.Archive(tmp_path)).save(new())
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"has dim 2 and string keys\.$"):
        archive.restore(carls.Table(2))
