"""An archive that either package wrote restores, is followed and goes on in the other."""

import pickle

import numpy as np
import pytest
from changes import DIM, OPTIONS, change, fill, keys_of
from lite import helpers
from lite.helpers import refused, rows_in
from servers import wait_until
from support import gaussian, rows_of, saved_bytes, table_of, unsharded

import carls_lite
import carls_ops as carls

one_store = pytest.mark.one_store


def new(**options):
    return carls.Table(DIM, name="t", seed=1, **options)


def trained(**options):
    table, random = fill(new(**options)), np.random.default_rng(0)
    for _ in range(12):
        change(table, random)
    return table


@unsharded("a light table has its rows in another order")
@pytest.mark.parametrize(
    "options", [*OPTIONS.values(), {"optimizer": carls.optimizers.sgd(0.1)}], ids=[*OPTIONS, "sgd"]
)
def test_a_light_table_hands_all_of_a_trainers_state_on(tmp_path, options):
    carls.Archive(tmp_path).save(table := trained(**options))
    (archive := carls_lite.Archive(tmp_path)).restore(light := carls_lite.Table(DIM))
    if not table.auto_apply:  # The light table has applied the step that waited.
        table.apply_gradients()
    for own in (light, table):
        own.assign(keys_of([1, 2000]), gaussian(2, DIM))
        own.remove(keys_of([2]))
        own.tag(keys_of([4]), "edited")
    assert archive.save(light) == 2
    assert len(archive._directory.read(2).files()) == 2, "It holds only the changes."
    carls.Archive(tmp_path).restore(resumed := new(**options))
    assert saved_bytes(resumed) == saved_bytes(table)
    assert carls.Archive(tmp_path).save(resumed) == 3


def test_a_light_table_follows_a_trainer_and_keeps_its_slots(tmp_path):
    archive, table = carls.Archive(tmp_path), trained()
    with carls_lite.Archive(tmp_path).follow(light := carls_lite.Table(DIM), 0.002):
        for number in range(3):
            table.remove(keys_of([number]))
            archive.save(table)
            wait_until(lambda: rows_in(light) == rows_of(table))
    carls_lite.Archive(tmp_path).save(light)
    archive.restore(resumed := new())
    keys = table.to_tensors()[0]
    np.testing.assert_array_equal(*(own.slot("accumulator", keys) for own in (resumed, table)))


def test_any_trainer_follows_a_light_table_and_goes_on_from_it(tmp_path):
    archive, light = carls_lite.Archive(tmp_path), helpers.table_of(gaussian(500, DIM))
    archive.save({"t": light, "other": helpers.table_of([[1]])})
    table = new(optimizer=carls.optimizers.adam())
    with carls.Archive(tmp_path).follow(table, 0.002):
        light.remove(["k1"])
        archive.save(light)
        wait_until(lambda: rows_of(table) == rows_in(light))
    table.assign(["k2"], gaussian(1, DIM), slots={"v": 7})
    assert carls.Archive(tmp_path).save(table) == 3
    carls.Archive(tmp_path).restore(
        both := {"t": new(optimizer=carls.optimizers.adam()), "other": carls.Table(1)}
    )
    assert saved_bytes(both["t"]) == saved_bytes(table)
    assert rows_of(both["other"]) == {b"k0": [1]}


@one_store
def test_a_light_table_drops_a_trainers_state_only_when_told_to(tmp_path):
    carls.Archive(tmp_path).save(table := trained())
    rows_alone = carls_lite.Archive(tmp_path, optimizer_state=False)
    rows_alone.restore(light := carls_lite.Table(DIM))
    with refused(r"'t' .* has an optimizer's state, which this table lacks.*archive\.restore"):
        carls_lite.Archive(tmp_path).save(light)
    assert rows_alone.save(light) == 2
    carls.Archive(tmp_path).restore(resumed := new())
    assert (rows_of(resumed), resumed.step) == (rows_of(table), 0)


@one_store
def test_each_archive_names_the_package_whose_tables_it_takes(tmp_path):
    with pytest.raises(TypeError, match=r"from carls\.$"):
        carls.Archive(tmp_path).save(carls_lite.Table(1))
    with pytest.raises(TypeError, match=r"from carls_lite\.$"):
        carls_lite.Archive(tmp_path).save(carls.Table(1))
    with carls.Server() as server:
        table_of([[1]], name="t", service_address=server.address)
        with pytest.raises(ValueError, match="'t' is on a server"):
            carls_lite.Archive(tmp_path).save(carls_lite.connect(server.address, "t"))


@one_store
def test_a_follower_leaves_the_errors_of_its_block_alone(tmp_path):
    with pytest.raises(carls_lite.NotFoundError), carls.Archive(tmp_path).follow(new()):
        carls_lite.open(tmp_path / "absent")


@one_store
def test_an_archive_that_an_earlier_release_pickled_goes_on(tmp_path):
    (archive := carls.Archive(tmp_path)).save(table := new())
    released = ("_directory", "_keep", "_optimizer_state", "_writer", "_known")
    archive.__dict__ = {name: vars(archive)[name] for name in released}
    former = (
        pickle.dumps(archive, 0)
        .replace(b"carls_ops\nArchive", b"carls_ops._archive.archive\nArchive")
        .replace(b"carls_lite._archive.directory", b"carls_ops._archive.directory")
    )
    assert former.count(b"carls_ops._archive.") == 2
    assert pickle.loads(former).save(table) == 2
