"""A save replaces no table by a stranger, and drops none, unless it is told to."""

import json
import os

import pytest

from carls_lite import Archive, DataLossError, Table, _cli
from carls_lite._archive.versions import checksum

from .helpers import refused, rows_in, run_code, table_of

pytestmark = pytest.mark.one_store


def trained(name, value=1):
    return table_of([[value, 0]], [f"a key of {name}"], name=name)


def names_in(archive):
    return list(archive._directory.read(archive.versions()[-1]).tables)


def lost(match):
    return pytest.raises(DataLossError, match=match)


def damage(path):
    data = bytearray(path.read_bytes())
    data[30] ^= 1
    path.write_bytes(data)


def test_a_version_that_names_no_origins_refuses_strangers_and_takes_a_rollback(tmp_path):
    archive, table = Archive(tmp_path), trained("t")
    for _ in range(2):
        manifest = tmp_path / f"version-{archive.save(table)}.json"
        contents = json.loads(manifest.read_text())
        del contents["origins"], contents["checksum"]
        manifest.write_text(json.dumps(contents | {"checksum": checksum(contents)}))
        archive.restore(table)
    with refused("already has 't'"):
        archive.save(other := trained("t"))
    archive.restore(other, 1)
    assert archive.save(other) == 3


def test_the_advice_to_replace_names_the_tables_that_would_go_and_how_to_keep_them(tmp_path):
    archive, users, items = Archive(tmp_path), trained("users"), trained("items", 2)
    archive.save({"users": users, "items": trained("items")})
    for tables in (items, {"items": items}):
        with refused(r"replace=True\)\. That drops 'users'\. .*restore\(\{'users': table\}\)"):
            archive.save(tables)
    with refused("That drops 'items', 'users'"):
        archive.save(trained("tags"))
    archive.restore({"users": (kept := Table(2))})
    archive.save({"users": kept, "items": items}, replace=True)
    assert (names_in(archive), rows_in(kept)) == (["users", "items"], rows_in(users))


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_an_archive_without_a_readable_version_is_not_taken_for_empty(tmp_path, capsys, fault):
    Archive(tmp_path).save(trained("t"))
    (damage if fault == "damaged" else os.remove)(tmp_path / "version-1.json")
    before, archive = set(tmp_path.iterdir()), Archive(tmp_path, keep=1)
    with lost(f"version-N.json are {fault}.*replace=True"):
        archive.save(table := trained("t", 2))
    assert set(tmp_path.iterdir()) == before
    assert _cli.main(["inspect", str(tmp_path)]) == 1
    assert "verified" not in capsys.readouterr().out
    archive.save(table, replace=True)
    assert _cli.main(["inspect", str(tmp_path)]) == 0


def test_a_first_save_that_was_killed_does_not_block_the_next(tmp_path):
    code = """
        import os, sys, carls_lite
        carls_lite._archive.directory.Directory.commit = lambda *_: os._exit(0)
        carls_lite.Archive(sys.argv[1]).save(carls_lite.Table(2))
        """
    run_code(code, folder := tmp_path / "archive")
    (left,) = folder.glob("*.carls")
    assert _cli.main(["inspect", str(folder)]) == 1
    assert Archive(folder).save(trained("t")) == 1
    assert not left.exists()
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize("latest", ["users", "tags"])
def test_no_table_is_carried_over_or_dropped_past_a_damaged_version(tmp_path, latest):
    archive, tables = Archive(tmp_path), {name: trained(name) for name in ("users", "items")}
    archive.save(tables)
    (tables := {latest: trained(latest)} | tables)[latest].assign(["new"], [[0, 0]])
    archive.save({latest: tables[latest]})
    damage(tmp_path / "version-2.json")
    for writer in (archive, Archive(tmp_path)):
        with lost(r"version-2\.json is damaged.*from version 1"):
            writer.save({name: table for name, table in tables.items() if name != latest})
    assert archive.save(tables) == 3
    damage(tmp_path / "version-3.json")
    archive.restore(copies := {"users": Table(2), "items": Table(2)}, 1)
    assert archive.save(copies) == 4


def test_unnamed_tables_that_are_made_again_are_not_added_beside_the_old(tmp_path):
    archive, (first, second, third) = Archive(tmp_path), (Table(2) for _ in range(3))
    archive.save({first.name: first})
    with refused(f"add '{second.name}' .* beside '{first.name}'.*name=.*That drops"):
        archive.save({second.name: second})
    archive.save({first.name: first, third.name: third})
    for name in ("users", "items"):  # Each is another job's.
        Archive(tmp_path).save({name: trained(name)})
    assert names_in(archive) == [first.name, third.name, "users", "items"]
