"""What names a class still finds it, wherever that is defined by now."""

import json
import pickle
import pickletools

import keras
import pytest
import tensorflow as tf

import carls_ops as carls

pytestmark = pytest.mark.one_store

FORMER_PLACES = {
    "_counter": "Counter",
    "_feature": "Feature",
    "_layers.embedding": "DynamicEmbedding",
    "_layers.features": "FeatureEmbedding",
    "_layers.lookup_by_name": "DynamicEmbeddingLookup",
    "_layers.losses": "SampledSigmoid SampledSoftmax",
    "_layers.top_k": "TopK",
    "_remote": "Credentials",
    "_results": "MostCommon SampledLogits SampledNegatives SampleResult Snapshot TopKResult",
    "_table": "Table",
    "_table.losses": "SampledLogits",
    "_table.negatives": "SampledNegatives",
    "_table.saving": "Snapshot",
    "_table.search": "SampleResult TopKResult",
}
RESULTS = [getattr(carls, name) for name in FORMER_PLACES["_results"].split()]
MAKERS = {
    "Table": lambda table: table,
    "Counter": lambda _: carls.Counter(),
    "Feature": carls.Feature,
    "DynamicEmbedding": carls.layers.DynamicEmbedding,
    "FeatureEmbedding": lambda table: carls.layers.FeatureEmbedding({"a": carls.Feature(table)}),
    "DynamicEmbeddingLookup": lambda table: carls.DynamicEmbeddingLookup(table.config, "words"),
    "SampledSigmoid": lambda table: carls.layers.SampledSigmoid(table, 4),
    "SampledSoftmax": lambda table: carls.layers.SampledSoftmax(table, 4),
    "TopK": lambda table: carls.layers.TopK(table, 1),
    **{kind.__name__: lambda _, kind=kind: kind(*kind._fields) for kind in RESULTS},
}


@pytest.mark.parametrize(("module", "names"), FORMER_PLACES.items())
def test_a_releases_pickle_finds_each_class_where_it_was(module, names):
    for name in names.split():
        found = pickle.loads(f"ccarls_ops.{module}\n{name}\n.".encode())
        assert found is (getattr(carls, name, None) or getattr(carls.layers, name))


@pytest.mark.parametrize(("name", "make"), MAKERS.items(), ids=MAKERS)
def test_a_new_pickle_names_no_private_module(name, make):
    pickled = pickle.dumps(make(carls.Table(2)))
    texts = [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)]
    modules = {text for text in texts if text.startswith("carls_")}
    assert modules in ({"carls_ops"}, {"carls_ops.layers"})
    assert type(pickle.loads(pickled)).__name__ == name


@pytest.mark.parametrize("training", [False, True])
def test_a_keras_file_with_training_in_the_place_of_weights_loads(tmp_path, training):
    keys = keras.Input([], dtype="string")
    layer = carls.layers.DynamicEmbedding(carls.Table(2))
    model = keras.Model(keys, layer(keys, training=training))
    model.save(tmp_path / "model", zipped=False)
    config = json.loads((path := tmp_path / "model/config.json").read_text())
    (call,) = config["config"]["layers"][1]["inbound_nodes"]
    call["args"].append(call["kwargs"].pop("training"))
    path.write_text(json.dumps(config))
    loaded, unknown = keras.saving.load_model(tmp_path / "model"), tf.constant(["tea"])
    assert loaded(unknown).numpy().tolist() == model(unknown).numpy().tolist()
    assert loaded(unknown).numpy().any() == training
