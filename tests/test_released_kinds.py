"""The kinds of file that the first release lacked open too, whole, in every later one."""

import json
import pickle
import shutil

import numpy as np
import pytest
import released_graphs
import released_models
import tensorflow as tf
from released_tables import (
    ARCHIVES,
    KEYS,
    MAKES,
    VECTOR_FILES,
    change,
    new_manual_table,
    new_table,
    rows,
    state,
)
from servers import tables_on
from support import ROOT, assert_close

import carls_lite
import carls_ops as carls

RELEASES = sorted(path.parent for path in ROOT.glob("tests/fixtures/releases/*/tables"))
pytestmark = [
    pytest.mark.one_store,
    pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name),
]


def expected(release, part, name):
    return json.loads((release / "expected.json").read_text())[part][name]


def assert_lite_has(table, wanted):
    keys = [key if table.key_dtype == "string" else int(key) for key in wanted]
    assert len(table) == len(keys)
    found = zip(table.lookup(keys).tolist(), table.counts(keys).tolist(), strict=True)
    assert list(map(list, found)) == list(wanted.values())


@pytest.mark.parametrize("where", ["local", "remote", "sharded"])
@pytest.mark.parametrize("make", MAKES)
def test_a_save_loads_with_its_slots_tags_and_dates(release, make, where):
    with tables_on(where):
        table = carls.Table.load(release / f"tables/{make}.carls")
        assert state(table) == expected(release, "tables", make)


@pytest.mark.parametrize("make", MAKES)
def test_a_save_opens_without_tensorflow(release, make):
    table = carls_lite.open(release / f"tables/{make}.carls")
    assert_lite_has(table, expected(release, "tables", make)["rows"])


def test_waiting_gradients_come_back_and_are_applied(release):
    table = new_manual_table()
    table.restore(release / "tables/waiting.carls")
    table.apply_gradients()
    found, wanted = rows(table), expected(release, "tables", "waiting")
    assert found.keys() == wanted.keys()
    for key, (values, count) in wanted.items():
        assert_close(found[key][0], values)
        assert found[key][1] == count


def test_a_counter_comes_back(release):
    checkpoint = tf.train.Checkpoint(counter=carls.Counter())
    checkpoint.read(str(release / "tables/counter/counter")).assert_consumed()
    unpickled = pickle.loads((release / "tables/counter.pickle").read_bytes())
    for counter in (checkpoint.counter, unpickled):
        assert counter.counts(["tea", "jam", "oil"]).numpy().tolist() == [2, 1, 0]
        assert counter.total() == 3


@pytest.mark.parametrize("name", ARCHIVES)
def test_each_version_of_an_archive_restores_and_the_archive_goes_on(release, name, tmp_path):
    store, makes, options = ARCHIVES[name]
    path = shutil.copytree(release / "tables" / name, tmp_path / name)
    archive = carls.Archive(path, **options)

    def states(tables):
        return {make: state(table, not options) for make, table in tables.items()}

    with tables_on(store):
        tables, later = ({make: new_table(make) for make in makes} for _ in range(2))
    for version, wanted in enumerate(expected(release, "tables", name), 1):
        assert archive.restore(tables, version) == version
        assert states(tables) == wanted
    for make in makes:
        assert_lite_has(carls_lite.open(path, make), wanted[make]["rows"])

    assert archive.save({make: change(table) for make, table in tables.items()}) == 3
    archive.restore(later)
    assert states(later) == states(tables)


def test_a_killed_server_comes_back_with_all_but_its_dropped_tables(release, tmp_path):
    path = shutil.copytree(release / "tables/killed", tmp_path / "data")
    wanted = expected(release, "tables", "killed")
    for _ in ("from the log", "from the saves"):
        with carls.Server(data_dir=path) as server:
            for make in MAKES.keys() - wanted.keys():
                with pytest.raises(tf.errors.NotFoundError):
                    carls.Table.connect(server.address, make)
            for make, parts in wanted.items():
                found = state(carls.Table.connect(server.address, make))
                assert (found["marks"], found["dtype"]) == (parts["marks"], parts["dtype"])
                # A logged step is computed again, perhaps by other instructions.
                numbers = ["rows", "slots", "clock", "step"]
                flat = [tf.nest.flatten([own[name] for name in numbers]) for own in (found, parts)]
                np.testing.assert_allclose(*flat, 1e-3 if make == "float16" else 1e-5, 1e-7)


@pytest.mark.parametrize("make", MAKES)
def test_a_parquet_file_loads(release, make):
    table = carls.Table.load_parquet(release / f"tables/{make}.parquet")
    assert rows(table) == expected(release, "tables", make)["rows"]


@pytest.mark.parametrize("name", VECTOR_FILES)
def test_a_vector_file_loads(release, name):
    wanted = {key: [row[0], 0] for key, row in expected(release, "tables", "dated")["rows"].items()}
    assert rows(carls.Table.load_word2vec(release / "tables" / name)) == wanted


def test_an_export_serves(release):
    served = tf.saved_model.load(str(release / "tables/export"))
    assert_close(served.serve(KEYS[:3]), expected(release, "tables", "export"))


@pytest.mark.parametrize("name", released_models.FILES)
@pytest.mark.parametrize("kind", released_models.MODELS)
def test_each_table_of_a_keras_model_gets_its_own_rows_and_trains_on(release, kind, name):
    wanted = expected(release, "models", kind)
    model = released_models.load(kind, release / "models" / kind / name)
    assert released_models.dense_state(model) == wanted["dense"]
    tables = wanted["checkpoint" if name == "checkpoint" else "tables"]
    assert released_models.table_state(model) == tables
    if tables == wanted["tables"]:
        model.reset_metrics()
        found = released_models.answers(model)
        assert found["metrics"] == pytest.approx(wanted["answers"]["metrics"], 1e-4)
        for moment in ("before", "after"):
            assert_close(found[moment], wanted["answers"][moment], 1e-4)


@pytest.mark.parametrize("name", released_graphs.GRAPHS)
def test_saved_graphs_answer_and_train_as_they_did(release, name):
    found = released_graphs.run(release / "graphs" / name)
    for (call, parts), (_, wanted) in zip(found, expected(release, "graphs", name), strict=True):
        for part, values in zip(parts, wanted, strict=True):
            np.testing.assert_allclose(part, values, rtol=1e-4, atol=1e-5, err_msg=call)
