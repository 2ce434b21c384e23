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
from carls_lite import _cli
from carls_ops._archive import writing

one_store = pytest.mark.one_store


def new(**options):
    return carls.Table(DIM, name="t", seed=1, **options)


def files_of(archive):
    return archive._directory.read(archive.versions()[-1]).files()


def flip_a_bit(path):
    """As a disk does, which leaves the file's times."""
    data, status = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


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


@one_store
@pytest.mark.parametrize(("keep", "saves"), [(1, 1), (3, 3), (10, 10), (None, 10)])
@pytest.mark.parametrize("version", [1, 2])
def test_the_writer_finds_a_flipped_bit_within_keep_saves(tmp_path, caplog, keep, saves, version):
    archive, table = carls.Archive(tmp_path, keep=keep), fill(new())
    for number in range(2 + saves):
        table.remove(keys_of([number]))
        if archive.save(table) == 2:
            flip_a_bit(damaged := next(tmp_path.glob(f"{version}-*")))
    archive.restore(copy := new())
    assert saved_bytes(copy) == saved_bytes(table)
    assert damaged.name in caplog.text


@one_store
@pytest.mark.parametrize("damage", ["missing", "flipped", "joined", "list"])
def test_inspect_verifies_each_version(tmp_path, capsys, damage):
    archive, table = carls.Archive(tmp_path / "archive", optimizer_state=False), fill(new())
    for number in range(3):
        table.assign(keys_of(range(100)), tf.fill([100, DIM], float(number)))
        archive.save(table)
    assert _cli.main(["inspect", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count("checksums verified: 't'") == 3
    second, third = (next(tmp_path.glob(f"archive/{number}-*")) for number in (2, 3))
    if damage == "missing":
        second.unlink()
    elif damage == "flipped":
        flip_a_bit(second)
    elif damage == "joined":  # At the start of the record of values, so each record is whole.
        own, other = second.read_bytes(), third.read_bytes()
        cut = other.index(tf.fill([100, DIM], 2.0).numpy().tobytes()) - 8
        second.write_bytes(own[:cut] + other[cut:])
    else:
        flip_a_bit(second := tmp_path / "archive/version-2.json")
    assert _cli.main(["inspect", str(tmp_path / "archive")]) == 1
    said, complaints = capsys.readouterr()
    assert ["verified:" in line for line in said.splitlines()] == [True, False, damage == "list"]
    assert complaints.count(second.name) == 1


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
