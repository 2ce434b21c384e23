"""`file://HOST/PATH` means `/PATH` wherever a path is taken, as it does in TensorFlow."""

import os

import keras
import pytest
from support import rows_of, table_of

import carls_ops as carls

pytestmark = pytest.mark.one_store


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("working"))
    yield
    assert not os.listdir()


@pytest.mark.parametrize("host", ["", "localhost"])
def test_files_land_where_the_url_says_and_are_read_from_there(tmp_path, host):
    url, table = f"file://{host}{tmp_path}", table_of([[1], [2]], name="t")
    table.save(f"{url}/data/t.carls")
    table.save_parquet(f"{url}/parts/0.parquet")
    table.save_word2vec(f"{url}/vectors.txt")
    table.save_projector(f"{url}/logs")
    carls.Archive(f"{url}/archive").save(table)
    model = keras.Sequential(
        [keras.Input([], dtype="string"), carls.layers.DynamicEmbedding(table)]
    )
    carls.save_model(model, f"{url}/model.keras")
    carls.export(model, f"{url}/export")
    names = ["archive", "data", "export", "logs", "model.keras", "parts", "vectors.txt"]
    assert sorted(os.listdir(tmp_path)) == names

    carls.Archive(f"{url}/archive").restore(restored := carls.Table(1))
    for loaded in (
        restored,
        carls.Table.load(f"{url}/data/t.carls"),
        carls.Table.load_parquet(f"{url}/parts"),
        carls.Table.load_word2vec(f"{url}/vectors.txt"),
    ):
        assert rows_of(loaded) == rows_of(table)
