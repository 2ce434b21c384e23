"""What a release wrote opens, whole, in every later one."""

import json
import pickle
import shutil

import doors
import numpy as np
import pytest
import tensorflow as tf
from released_files import KERAS_FILES, KEYS, new_table, table_state
from support import ROOT, assert_close

import carls_ops as carls

RELEASES = sorted((ROOT / "tests/fixtures/releases").iterdir())
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def expected(release, part):
    return json.loads((release / "expected.json").read_text())[part]


@pytest.mark.parametrize("name", ["table.carls", "shards/table.carls"])
def test_a_save_loads(release, name):
    assert table_state(carls.Table.load(release / name)) == expected(release, "table")


def test_a_pickle_loads(release):
    table = pickle.loads((release / "table.pickle").read_bytes())
    assert table_state(table) == expected(release, "table")


def test_a_checkpoint_restores(release):
    checkpoint = tf.train.Checkpoint(table=new_table(seed=0))
    checkpoint.read(str(release / "table_checkpoint/table")).assert_consumed()
    assert table_state(checkpoint.table) == expected(release, "table")


def test_a_knowledge_bank_restores(release):
    config = new_table().config
    path = release / "knowledge_bank/drinks/embedding_store_meta_data.pbtxt"
    carls.restore_knowledge_bank(config, "drinks", path)
    assert table_state(carls.get_table("drinks", config)) == expected(release, "table")


@pytest.mark.one_store
def test_a_data_directory_is_served(release, tmp_path):
    shutil.copytree(release / "data_directory", tmp_path / "data")
    with carls.Server(data_dir=tmp_path / "data") as server:
        assert table_state(new_table(service_address=server.address)) == expected(release, "table")


@pytest.mark.one_store
@pytest.mark.parametrize("name", ["saved_model", "sharded_saved_model"])
def test_a_saved_model_serves_and_trains_on(release, name):
    loaded = tf.saved_model.load(str(release / name))
    rows, _, counts = found = loaded.read(KEYS)
    for part, wanted in zip(found, expected(release, "read"), strict=True):
        assert_close(part, wanted)
    assert np.isfinite(loaded.step(KEYS))
    new_rows, _, new_counts = loaded.read(KEYS)
    assert np.all(new_rows != rows)
    assert np.all(new_counts == counts + 3)


@pytest.mark.one_store
@pytest.mark.parametrize("name", KERAS_FILES)
def test_a_keras_file_loads(release, name):
    model = doors.DOORS[name][1](release / "keras" / name)
    assert doors.state(model) == expected(release, "keras")
