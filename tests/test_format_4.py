"""An archive and a killed server's directory, as this format first wrote them.

Run as a program, this writes them anew.
"""

import shutil
import tempfile

import numpy as np
import pytest
from support import ROOT, rows_of, train

import carls_ops as carls

pytestmark = pytest.mark.one_store
FOLDER = ROOT / "tests/fixtures/format4"


def new_table(**place):
    options = {"key_dtype": "int64", "max_size": 100, "optimizer": carls.optimizers.sgd()}
    return carls.Table(2, name="t", seed=1, **options, **place)


def live(table, save):
    table.assign(np.arange(100), np.arange(200).reshape(100, 2))
    table.set_clock(5)
    save()
    table.remove([0])
    table.assign([7], [[0, 0]], counts=[8])
    train(table, lambda: table.lookup([7]) * [1, 2])
    table.add([500])
    table.tag([500], "new")
    save()


def check(table):
    assert table.to_tensors()[0].numpy().tolist() == [99, *range(1, 99), 500]
    assert [rows_of(table)[key] for key in (7, 99)] == [[-1, -2], [198, 199]]
    assert (table.clock, table.counts(7), table.tags(500)) == (5, 9, [b"new"])
    assert table.last_seen([1, 7, 500]).numpy().tolist() == [0, 5, 5]
    table.add([501])
    assert not table.contains(1)


def test_an_archive_restores():
    archive, table = carls.Archive(FOLDER / "archive"), new_table()
    assert archive.restore(table, 1) == 1
    assert table.contains(0)
    assert archive.restore(table) == 2
    check(table)


def test_a_log_is_replayed(tmp_path):
    with carls.Server(data_dir=shutil.copytree(FOLDER / "killed", tmp_path / "data")) as server:
        check(new_table(service_address=server.address))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as data, carls.Server(data_dir=data) as server:
        table = new_table(service_address=server.address)
        live(table, lambda: carls.Archive(FOLDER / "archive").save(table))
        shutil.copytree(data, FOLDER / "killed")
