"""Archives: versions that hold what changed, rollback, and followers."""

import itertools
import json
import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from changes import DIM, OPTIONS, change, fill, keys_of
from servers import tables_on, wait_until
from support import gaussian, rows_of, saved_bytes, table_of, unsharded

import carls_ops as carls
from carls_lite._archive.restoring import Restorer

one_store = pytest.mark.one_store


def new(name="t", **options):
    return carls.Table(DIM, name=name, seed=1, **options)


def size_of(directory, version):
    return sum(file.stat().st_size for file in directory.glob(f"{version}-*"))


def with_versions(directory, count=3, **options):
    """Returns an archive, its table, and that table's bytes by version."""
    archive, table, states = carls.Archive(directory, **options), fill(new()), {}
    for number in range(count):
        table.assign(keys_of(range(number, 1000, 100)), gaussian(10, DIM, seed=number))
        states[archive.save(table)] = saved_bytes(table)
    return archive, table, states


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_every_version_restores_as_a_whole_save_would(tmp_path, options):
    random, archive = np.random.default_rng(0), carls.Archive(tmp_path, keep=None)
    table, copy, states = fill(new(**options)), new(**options), {}
    reader = Restorer(archive._directory, archive._checked(copy), True)
    for turn in range(30):
        for _ in range(random.integers(5)):
            change(table, random)
        states[version := archive.save(table)] = saved_bytes(table)
        reader.read(version)  # As a follower does, with indexes that must keep up.
        assert saved_bytes(copy) == states[version]
        for ask in (
            lambda t: t.top_k(gaussian(2, DIM), 9, without_tags="tag 1"),
            lambda t: t.most_common(9),
        ):
            np.testing.assert_equal(*([part.numpy() for part in ask(t)] for t in (copy, table)))
        if turn % 10 == 9:  # The run resumes.
            archive, table = carls.Archive(tmp_path, keep=None), new(**options)
            archive.restore(table)
    assert archive.versions() == list(range(1, 31))
    assert sum(size_of(tmp_path, version) < len(states[version]) / 2 for version in states) > 15
    for version, state in states.items():
        assert archive.restore(copy, version) == version
        assert saved_bytes(copy) == state


def test_a_save_costs_what_has_changed_also_after_resuming(tmp_path):
    table = table_of(gaussian(30_000, 64), np.arange(30_000), key_dtype="int64")
    carls.Archive(tmp_path).save(table)
    resumed, archive = carls.Table(64, key_dtype="int64"), carls.Archive(tmp_path)
    assert archive.restore(resumed) == 1
    resumed.assign(np.arange(0, 30_000, 100), gaussian(300, 64))
    assert archive.save(resumed) == 2
    assert size_of(tmp_path, 2) < 0.012 * size_of(tmp_path, 1)


@unsharded
def test_changes_never_outweigh_the_table_and_old_files_go(tmp_path):
    archive, table = carls.Archive(tmp_path, keep=2), fill(new())
    (tmp_path / "notes.txt").write_text("mine")
    for version in range(1, 16):
        table.assign(keys_of(range(200)), gaussian(200, DIM, seed=version))
        archive.save(table)
        whole, *changes = archive._directory.read(version).files()
        assert sum(file.size for file in changes) < whole.size
    assert archive.versions() == [14, 15]
    needed = {
        file.name for version in (14, 15) for file in archive._directory.read(version).files()
    }
    others = {"LOCK", "notes.txt", "version-14.json", "version-15.json"}
    assert {file.name for file in tmp_path.iterdir()} == needed | others
    with pytest.raises(tf.errors.NotFoundError, match=r"no version 3. It has \[14, 15\]"):
        archive.restore(table, 3)


def test_after_a_rollback_or_with_another_table_the_next_version_is_new_and_whole(tmp_path):
    archive, table, states = with_versions(tmp_path)
    archive.restore(table, 1)
    table.add(["later"])
    states[archive.save(table)] = saved_bytes(table)
    stranger = fill(new())
    states[archive.save(stranger, replace=True)] = saved_bytes(stranger)
    for version in range(1, 6):
        archive.restore(table, version)
        assert saved_bytes(table) == states[version]


@unsharded
def test_two_archives_of_one_table_each_save_their_own_changes(tmp_path):
    table, copy = fill(new()), new()
    often, seldom = (carls.Archive(tmp_path / name) for name in ("often", "seldom"))
    seldom.save(table)
    for number in range(20):
        table.remove(keys_of([number]))
        often.save(table)
    seldom.save(table)
    assert size_of(tmp_path / "seldom", 2) < size_of(tmp_path / "seldom", 1) / 10
    seldom.restore(copy)
    assert saved_bytes(copy) == saved_bytes(table)


@one_store
@pytest.mark.parametrize(("first", "second"), [("local", "sharded"), ("sharded", "local")])
def test_a_version_restores_onto_other_shards(tmp_path, first, second):
    with tables_on(first):
        archive, table, _ = with_versions(tmp_path)
    with tables_on(second):
        archive.restore(other := new())
        assert rows_of(other) == rows_of(table)
        other.remove(keys_of([1]))
        archive.save(other)
    archive.restore(table)
    assert rows_of(other) == rows_of(table)


def test_without_the_optimizers_state_any_optimizer_restores(tmp_path):
    archive, table, states = with_versions(tmp_path, optimizer_state=False)
    assert size_of(tmp_path, 1) < 0.75 * len(states[1])
    other, expected = (new(optimizer=carls.optimizers.adam(), max_size=950) for _ in range(2))
    carls.Archive(tmp_path).restore(other)
    expected.restore(table.snapshot(), optimizer_state=False)
    assert len(other) == len(expected)
    archive.restore(other := new(optimizer=carls.optimizers.adam()))
    assert rows_of(other) == rows_of(table)


@one_store
def test_tables_are_saved_at_one_instant_beside_their_writer(tmp_path):
    keys, stop = np.arange(20_000), threading.Event()
    tables, copies = ({name: carls.Table(8, key_dtype="int64") for name in "ab"} for _ in range(2))

    def write():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(1)):
            for table in tables.values():
                table.assign(keys, tf.fill([len(keys), 8], float(number)))

    archive, seen = carls.Archive(tmp_path), set()
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            wait_until(lambda: len(tables["b"]))
            for _ in range(12):
                archive.save(tables)
                archive.restore(copies)
                (a,), (b,) = (np.unique(copy.to_tensors()[1]) for copy in copies.values())
                assert a - b in (0, 1)
                seen.add(a)
        finally:
            stop.set()
        writer.result()
    assert len(seen) > 3


@unsharded
@pytest.mark.parametrize("damage", ["missing", "cut", "changed", "swapped"])
@pytest.mark.parametrize("pattern", ["1-1-*", "2-1-*", "version-3.json"])
def test_a_bad_file_is_named_and_no_table_changes(tmp_path, pattern, damage):
    archive, tables = carls.Archive(tmp_path), {name: fill(new(name)) for name in "ab"}
    for number in range(3):
        for table in tables.values():
            table.remove(keys_of([number]))
        archive.save(tables)
    (file,) = tmp_path.glob(pattern)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    if damage == "missing":
        file.unlink()
    elif damage == "swapped":
        shutil.copy(next(tmp_path.glob(pattern.replace("-1-", "-0-").replace("3", "2"))), file)
    else:
        file.write_bytes(data[:50] if damage == "cut" else data)
    copies = {name: new(name) for name in "ab"}
    if (pattern, damage) == ("version-3.json", "missing"):
        assert archive.restore(copies) == 2
        return
    with pytest.raises(tf.errors.DataLossError, match=file.name):
        archive.restore(copies)
    assert [len(copy) for copy in copies.values()] == [0, 0]
    if damage in ("missing", "cut"):
        assert 3 not in archive.versions()
        archive.restore(copies, archive.save(tables))
        assert saved_bytes(copies["b"]) == saved_bytes(tables["b"])


@one_store
def test_a_second_writer_is_refused(tmp_path):
    first, table, _ = with_versions(tmp_path, 1)
    second = carls.Archive(tmp_path)
    with (
        first._directory.writing(),
        pytest.raises(tf.errors.FailedPreconditionError, match="is saving"),
    ):
        second.save(table)
    assert second.save(table) == 2
    with pytest.raises(tf.errors.FailedPreconditionError, match="has saved version 2"):
        first.save(table)
    first.restore(table)
    assert first.save(table) == 3


@unsharded
def test_a_followers_readers_see_whole_versions_in_order(tmp_path):
    archive, table = carls.Archive(tmp_path, keep=None), fill(new())
    keys, served, seen = keys_of(range(0, 1000, 10)), new(), []

    def look():
        (value,) = np.unique(served.lookup(keys, False))
        seen.append(value)
        return value

    with carls.Archive(tmp_path).follow(served, every=0.001):
        for number in range(1, 16):
            table.assign(keys, np.full((100, DIM), number))
            archive.save(table)
            if number == 7:
                served.add(["its own change"])
            wait_until(lambda number=number: look() >= number - number % 3)
    assert seen == sorted(seen)
    assert saved_bytes(served) == saved_bytes(table)


def test_a_follower_logs_damage_and_stays_until_a_good_version(tmp_path, caplog):
    source, mirror = tmp_path / "source", tmp_path / "mirror"
    archive, table, states = with_versions(source, 1)
    shutil.copytree(source, mirror)
    with carls.Archive(mirror).follow(served := new(), every=0.005):
        assert saved_bytes(served) == states[1]
        table.add(["new"])
        archive.save(table)
        shutil.copy(source / "version-2.json", mirror)
        wait_until(lambda: ".carls is missing" in caplog.text)
        assert saved_bytes(served) == states[1]
        for file in source.glob("2-*"):
            shutil.copy(file, mirror)
        wait_until(lambda: served.contains("new"))


@one_store
def test_an_archive_may_be_in_another_file_system():
    archive, table, states = with_versions(f"ram://{uuid.uuid4().hex}/archive", keep=2)
    assert archive.versions() == [2, 3]
    archive.restore(table, 2)
    assert saved_bytes(table) == states[2]


@one_store
def test_bad_calls_are_named(tmp_path):
    archive, table, _ = with_versions(tmp_path, 1)
    adam = new(optimizer=carls.optimizers.adam())
    for call, error, message in [
        (lambda: archive.save([table]), TypeError, "a Table, or a dict"),
        (lambda: archive.save({}), ValueError, "must hold a table"),
        (lambda: archive.save({"a": table, "b": table}), ValueError, "same table as 'a'"),
        (lambda: archive.restore({"items": table}), ValueError, "no table 'items'. It has 't'"),
        (lambda: archive.restore(carls.Table(2)), tf.errors.InvalidArgumentError, "dim 6"),
        (lambda: archive.restore(adam), tf.errors.InvalidArgumentError, "optimizer_state=False"),
        (lambda: archive.follow(table, every=0), ValueError, "every is 0"),
        (lambda: carls.Archive(tmp_path, keep=0), ValueError, "keep is 0"),
        (
            lambda: carls.Archive(tmp_path / "no").restore(table),
            tf.errors.NotFoundError,
            "no version",
        ),
        (tf.function(lambda: archive.save(table)), RuntimeError, "run eagerly"),
    ]:
        with pytest.raises(error, match=message):
            call()
    table.add(["new"])
    archive.save(table)
    with pytest.raises(tf.errors.FailedPreconditionError, match="only the changes"):
        table.restore(next(tmp_path.glob("2-*")))
    manifest = tmp_path / "version-2.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(tf.errors.UnimplementedError, match="Upgrade"):
        archive.restore(table)
