"""A save replaces no table by a stranger, and drops none, unless it is told to."""

import pytest
import tensorflow as tf
from support import rows_of, table_of

import carls_ops as carls

one_store = pytest.mark.one_store


def trained(name, value=1):
    return table_of([[value, 0]], [f"a key of {name}"], name=name)


def refused(match):
    return pytest.raises(tf.errors.FailedPreconditionError, match=match)


def names_in(archive):
    return list(archive._directory.read(archive.versions()[-1]).tables)


def test_a_trainer_that_has_not_restored_is_refused_and_told_both_remedies(tmp_path):
    carls.Archive(tmp_path).save({"users": trained("users")})
    before, again = set(tmp_path.iterdir()), trained("users", 2)
    for tables in (again, {"users": again}):
        with refused(r"already has 'users'.*archive\.restore\(tables\).*replace=True"):
            carls.Archive(tmp_path).save(tables)
    assert set(tmp_path.iterdir()) == before
    assert carls.Archive(tmp_path).save(again, replace=True) == 2
    assert carls.Archive(tmp_path).save(again) == 3


def test_no_table_is_stored_under_anothers_name(tmp_path):
    archive, users, items = carls.Archive(tmp_path), trained("users"), trained("items")
    archive.save(users)
    with refused("'items' descends from no table .* which has 'users'"):
        archive.save(items)
    archive.save({"items": items})
    with refused("already has 'users', 'items'"):
        archive.save({"users": items, "items": users})
    archive.save(trained("tags"), replace=True)
    assert names_in(archive) == ["tags"]


def test_a_lone_table_keeps_the_name_that_it_was_restored_from(tmp_path):
    archive = carls.Archive(tmp_path)
    archive.save(trained("users"))
    archive.restore(unnamed := carls.Table(2))
    archive.save(unnamed)
    assert names_in(archive) == ["users"]


def test_other_tables_are_carried_over_until_they_are_dropped(tmp_path):
    archive, users, items = carls.Archive(tmp_path, keep=2), trained("users"), trained("items")
    archive.save({"users": users, "items": items})
    for number in range(4):
        items.add([str(number)])
        archive.save({"items": items} if number % 2 else items)
    archive.restore(copies := {"users": carls.Table(2), "items": carls.Table(2)})
    assert [rows_of(copy) for copy in copies.values()] == [rows_of(users), rows_of(items)]
    archive.save({"users": users})
    archive.save({"items": items}, replace=True)
    assert names_in(archive) == ["items"]


@one_store
def test_a_table_that_cannot_be_carried_over_is_named(tmp_path):
    archive, users, items = carls.Archive(tmp_path), trained("users"), trained("items")
    archive.save({"users": users, "items": items})
    with refused("'users' .* optimizer_state=True, so it cannot be carried over"):
        carls.Archive(tmp_path, optimizer_state=False).save(items)
    next(tmp_path.glob("1-0-*")).unlink()
    with pytest.raises(tf.errors.DataLossError, match=r"missing\. Save 'users' with the others"):
        archive.save(items)
    assert archive.save({"users": users, "items": items}) == 2
    assert archive.versions() == [2]


def test_a_table_that_is_restored_from_one_archive_goes_on_in_its_other(tmp_path):
    table = trained("t")
    for name in ("full", "served"):
        carls.Archive(tmp_path / name).save(table)
    carls.Archive(tmp_path / "full").restore(resumed := carls.Table(2))
    assert carls.Archive(tmp_path / "served").save(resumed) == 2


@one_store
def test_any_client_of_a_servers_table_goes_on_also_after_a_restart(tmp_path):
    for version in (1, 2):
        with carls.Server(data_dir=tmp_path / "data") as server:
            table = carls.Table(2, name="t", service_address=server.address)
            assert carls.Archive(tmp_path / "archive").save(table) == version
    with carls.Server() as server, refused("already has 't'"):
        table = carls.Table(2, name="t", service_address=server.address)
        carls.Archive(tmp_path / "archive").save(table)


@one_store
@pytest.mark.parametrize("alone", [True, False])
def test_what_one_client_has_restored_another_may_save(tmp_path, alone):
    carls.Archive(tmp_path).save({"t": trained("t")})
    with carls.Server() as server:
        carls.Archive(tmp_path).restore(carls.Table(2, name="t", service_address=server.address))
        with refused("already has 't'"):
            carls.Archive(tmp_path).save(
                {"t": carls.Table(2, name="other", service_address=server.address)}
            )
        for version in (2, 3):
            table = carls.Table.connect(server.address, "t")
            assert carls.Archive(tmp_path).save(table if alone else {"t": table}) == version
    assert not list(tmp_path.glob("restored-*"))
