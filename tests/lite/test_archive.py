"""Archives of light tables: versions that hold what changed, damage, and killed writers."""

import subprocess
import sys
import time

import numpy as np
import pytest

import carls_lite
from carls_lite import Archive, DataLossError, Table, _cli
from carls_lite._archive.directory import Directory

from .helpers import flip_a_bit, gaussian, names, refused, rows_in, state_in, table_of, wait_until

pytestmark = pytest.mark.one_store


def filled(**options):
    return table_of(gaussian(1000, 6), name="t", **options)


def change(table, keys, random):
    chosen = keys[random.integers(len(keys), size=random.integers(1, 12))]
    rows, counts = random.normal(size=(len(chosen), 6)), random.integers(9, size=len(chosen))
    [
        lambda: table.assign(chosen, rows),
        lambda: table.assign(chosen, rows, counts),
        lambda: table.remove(chosen),
        lambda: table.tag(chosen, f"tag {random.integers(3)}"),
        lambda: table.untag(chosen),
    ][random.integers(5)]()


@pytest.mark.parametrize("options", [{}, {"key_dtype": "int64", "dtype": "bfloat16"}])
def test_every_reader_has_each_version_as_it_was_saved(tmp_path, options):
    random, keys = np.random.default_rng(0), np.arange(1100) if options else np.array(names(1100))
    archive, table = Archive(tmp_path, keep=None), filled(keys=keys[:1000], **options)
    states = {archive.save(table): state_in(table)}
    opened = carls_lite.open(tmp_path)
    with Archive(tmp_path).follow(follower := Table(6, **options), 0.001):
        for turn in range(1, 30):
            for _ in range(random.integers(5)):
                change(table, keys, random)
            states[archive.save(table)] = state = state_in(table)
            assert (opened.refresh(), state_in(opened)) == (turn + 1, state)
            wait_until(lambda state=state: state_in(follower) == state)
            if turn % 10 == 0:  # The program starts again.
                archive, table = Archive(tmp_path, keep=None), Table(6, **options)
                assert archive.restore(table) == turn + 1
    whole, *changes = sorted(file.stat().st_size for file in tmp_path.glob("*.carls"))[::-1]
    assert changes[0] < whole / 4
    for version, state in states.items():
        assert (archive.restore(table, version), state_in(table)) == (version, state)


def test_a_followers_own_changes_go_with_the_next_version(tmp_path):
    archive, table = Archive(tmp_path), filled()
    archive.save(table)
    with archive.follow(follower := Table(6), 0.001):
        follower.remove(["k1"])
        table.remove(["k2"])
        archive.save(table)
        wait_until(lambda: "k2" not in follower)
    assert state_in(follower) == state_in(table)


@pytest.mark.parametrize("reader", ["open", "restore"])
def test_a_reader_goes_on_to_the_version_that_has_just_dropped_its_own(
    tmp_path, monkeypatch, reader
):
    (archive := Archive(tmp_path, keep=1)).save(filled())
    check = Directory.check

    def after_a_save(*arguments, **options):
        monkeypatch.undo()
        archive.save(table_of(gaussian(1, 6), name="t"), replace=True)
        check(*arguments, **options)

    monkeypatch.setattr(Directory, "check", after_a_save)
    if reader == "open":
        table = carls_lite.open(tmp_path)
    else:
        assert Archive(tmp_path).restore(table := Table(6)) == 2
    assert len(table) == 1


def test_a_restore_that_fails_leaves_all_tables_as_they_were(tmp_path):
    (archive := Archive(tmp_path)).save({"a": table_of([[1, 2]]), "b": table_of([[1e6, 2]])})
    first = table_of([[3, 4]], ["own"])
    for second, text in [
        (Table(2, dtype="float16"), "has the value"),
        (Table(2, padding_key="k0"), "padding"),
        (Table(3), "has dim 2 and string keys, but table"),
        (Table(2, key_dtype="int64"), "has dim 2 and int64 keys"),
    ]:
        with pytest.raises(ValueError, match=text):
            archive.restore({"a": first, "b": second})
    flip_a_bit(file := next(tmp_path.glob("1-1-*")))
    with pytest.raises(DataLossError, match=file.name):
        archive.restore({"a": first, "b": Table(2)})
    assert rows_in(first) == {b"own": [3, 4]}


def test_a_restored_table_keeps_its_name_type_and_padding(tmp_path):
    Archive(tmp_path).save(table_of([[1 + 2**-20]], name="saved"))
    Archive(tmp_path).restore(table := Table(1, name="own", dtype="float16", padding_key="-"))
    assert (table.name, table.dtype, table.padding_key) == ("own", "float16", b"-")
    assert rows_in(table) == {b"k0": [1]}


def test_an_opened_table_can_be_published_but_takes_no_version(tmp_path):
    table_of([[1]], name="t").save(tmp_path / "save")
    archive, opened = Archive(tmp_path / "archive"), carls_lite.open(tmp_path / "save")
    archive.save(opened)
    assert rows_in(carls_lite.open(tmp_path / "archive", "t")) == {b"k0": [1]}
    archive.save(table_of([[2]], name="t"), replace=True)
    with pytest.raises(ValueError, match="'t' is read-only"):
        archive.restore(opened)
    with pytest.raises(ValueError, match="'t' is read-only"), archive.follow(opened):
        pass
    assert rows_in(opened) == {b"k0": [1]}


def test_bad_calls_are_named(tmp_path):
    (archive := Archive(tmp_path)).save(table := filled())
    for call, error, message in [
        (lambda: archive.save([table]), TypeError, "a Table, or a dict .* from carls_lite"),
        (lambda: archive.save({"a": 1}), TypeError, "a Table from carls_lite"),
        (lambda: archive.save({"a": table, "b": table}), ValueError, "same table as 'a'"),
        (lambda: archive.restore({"items": table}), ValueError, "no table 'items'. It has 't'"),
        (lambda: archive.restore(table, 2), carls_lite.NotFoundError, r"no version 2\. It has"),
        (lambda: Archive(tmp_path / "no").restore(table), carls_lite.NotFoundError, "no version"),
        (lambda: Archive(1), TypeError, "directory is 1"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with refused("already has 't'"):
        archive.save(filled())
    with archive._directory.writing(), refused("Another writer is saving"):
        Archive(tmp_path).save(table)


@pytest.mark.parametrize(("keep", "saves"), [(1, 1), (3, 3), (10, 10), (None, 10)])
@pytest.mark.parametrize("version", [1, 2])
def test_the_writer_finds_a_flipped_bit_within_keep_saves(tmp_path, caplog, keep, saves, version):
    archive, table = Archive(tmp_path, keep=keep), filled()
    for number in range(2 + saves):
        table.remove([f"k{number}"])
        if archive.save(table) == 2:
            flip_a_bit(damaged := next(tmp_path.glob(f"{version}-*")))
    archive.restore(copy := Table(6))
    assert state_in(copy) == state_in(table)
    assert damaged.name in caplog.text


@pytest.mark.parametrize("damage", ["missing", "flipped", "joined", "list"])
def test_inspect_verifies_each_version(tmp_path, capsys, damage):
    archive, table = Archive(tmp_path / "archive", optimizer_state=False), filled()
    for number in range(3):
        table.assign(names(100), np.full([100, 6], number))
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
        cut = other.index(np.full([100, 6], 2, np.float32).tobytes()) - 8
        second.write_bytes(own[:cut] + other[cut:])
    else:
        flip_a_bit(second := tmp_path / "archive/version-2.json")
    assert _cli.main(["inspect", str(tmp_path / "archive")]) == 1
    said, complaints = capsys.readouterr()
    assert ["verified:" in line for line in said.splitlines()] == [True, False, damage == "list"]
    assert complaints.count(second.name) == 1


WRITER = """
import sys, numpy as np, carls_lite
archive = carls_lite.Archive(sys.argv[1], keep=2)
tables = {name: carls_lite.Table(16, key_dtype="int64") for name in "ab"}
version = archive.restore(tables) if archive.versions() else 0
while True:
    for table in tables.values():
        table.assign(version % 9 * 200 + np.arange(200), np.full((200, 16), version + 1))
    print(version := archive.save(tables), flush=True)
"""


def test_a_killed_writer_leaves_every_acknowledged_version_whole(tmp_path, request):
    random, archive = np.random.default_rng(0), Archive(tmp_path)
    tables = {name: Table(16, key_dtype="int64") for name in "ab"}
    for _ in range(request.config.getoption("--kills", 8) // 2):
        with subprocess.Popen(
            [sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE
        ) as writer:
            said = writer.stdout.readline()
            time.sleep(random.uniform(0, 0.05))
            writer.kill()
            acknowledged = int((said + writer.stdout.read()).split()[-1])
        assert writer.returncode == -9
        assert archive.versions()[-1] - acknowledged in (0, 1)
        for version in archive.versions():
            archive.restore(tables, version)
            expected = {(own - 1) % 9: own for own in range(1, version + 1)}
            for table in tables.values():
                keys, values = table.to_numpy()
                assert len(keys) == 200 * len(expected)
                assert ([expected[key // 200] for key in keys] == values.T).all()


@pytest.mark.parametrize("option", [{"dtype": "float16"}, {"padding_key": "<pad>"}])
def test_a_job_that_edits_rows_does_not_change_their_type_or_padding_unasked(tmp_path, option):
    Archive(tmp_path).save(table_of([[1]], **option))
    (archive := Archive(tmp_path)).restore(table := Table(1))
    with refused(f"another {min(option)} than this table"):
        archive.save(table)
    archive.restore(alike := Table(1, **option))
    assert (archive.save(alike), archive.save(table, replace=True)) == (2, 3)


def test_an_opened_table_with_a_name_never_turns_into_another(tmp_path):
    (archive := Archive(tmp_path)).save({"users": table_of([[1]])})
    users = carls_lite.open(tmp_path)
    archive.save({"items": table_of([[2]])}, replace=True)
    with pytest.raises(carls_lite.NotFoundError, match="no table 'users'"):
        users.refresh()
    assert rows_in(users) == {b"k0": [1]}


def test_a_follower_keeps_to_its_table_when_its_namesake_is_added(tmp_path):
    (archive := Archive(tmp_path)).save({"items": (items := table_of([[1]]))})
    with Archive(tmp_path).follow(follower := Table(1, name="users"), 0.002):
        items.assign(["k0"], [[2]])
        archive.save({"items": items, "users": table_of([[3]])})
        wait_until(lambda: rows_in(follower) != {b"k0": [1]})
    assert rows_in(follower) == {b"k0": [2]}


@pytest.mark.parametrize("keep", [None, 40])
def test_a_save_reads_few_versions_however_many_are_kept(tmp_path, monkeypatch, keep):
    archive, table = Archive(tmp_path, keep=keep), table_of(gaussian(5000, 16))
    for number in range(60):
        table.assign(["k0"], gaussian(1, 16, seed=number // 2))
        archive.save(table)
    read, numbers = Directory.read, []
    monkeypatch.setattr(Directory, "read", lambda *call: numbers.append(call[1]) or read(*call))
    archive.save(table)
    assert len(set(numbers)) <= 3
    assert archive.versions() == list(range(62 - (keep or 61), 62))
    needed = {
        file.name for version in Directory(str(tmp_path)).readable() for file in version.files()
    }
    assert {path.name for path in tmp_path.glob("*.carls")} == needed
