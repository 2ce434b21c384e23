"""carls.export gives the live model's answers, with stock ops alone."""

import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, gaussian, names, run_python, table_of
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import carls_ops as carls
from carls_ops.layers import DynamicEmbedding, SampledSoftmax, TopK

HISTORY = tf.constant([["k1", "k2", "unknown"], ["k7", "", ""], ["", "", ""]])
SERVE = """
    import pickle, sys
    sys.modules["carls_ops"] = None
    import tensorflow as tf
    served = tf.saved_model.load(sys.argv[1])
    with open(sys.argv[1] + "/calls", "rb") as file:
        arguments = pickle.load(file)
    results = served.serve(*arguments), served.signatures["serve"](*map(tf.constant, arguments))
    with open(sys.argv[1] + "/results", "wb") as file:
        pickle.dump(tf.nest.map_structure(lambda result: result.numpy(), results), file)
"""


@pytest.fixture(autouse=True)
def autograph_warnings_are_errors(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")


def serve_elsewhere(path, *arguments):
    (path / "calls").write_bytes(pickle.dumps(arguments))
    run_python(path, code=SERVE)
    return pickle.loads((path / "results").read_bytes())


def assert_same(results, expected):
    for result, wanted in zip(tf.nest.flatten(results), tf.nest.flatten(expected), strict=True):
        if wanted.dtype == tf.float32:
            assert_close(result, wanted)
        else:
            np.testing.assert_array_equal(result, wanted)


def test_a_keras_model_serves_where_the_package_cannot_be_imported(tmp_path):
    table = table_of(gaussian(40, 4), initializer=carls.initializers.normal(0.5))
    history = keras.Input([None], dtype="string", name="history")
    genres = keras.layers.Embedding(3, 4)(
        keras.layers.StringLookup(vocabulary=["k1", "k7"])(history[:, 0])
    )
    query = keras.layers.Dense(4)(
        keras.layers.Dropout(0.5)(DynamicEmbedding(table, combiner="mean")(history) + genres)
    )
    model = keras.Model(history, TopK(table, 5)(query, exclude=history))
    carls.export(model, tmp_path)
    endpoint, signature = serve_elsewhere(tmp_path, HISTORY.numpy())
    assert_same(endpoint, model(HISTORY))
    keys, scores = model(HISTORY)
    expected = {"output_0": keys, "output_1": scores, "keys": keys, "scores": scores}
    assert set(signature) == set(expected)
    assert_same(signature, expected)


class Searcher(tf.Module):
    def __init__(self, table, similarity):
        self.table, self.similarity = table, similarity
        keys = tf.TensorSpec([None, None], table.key_dtype)
        signature = [keys, tf.TensorSpec([], tf.int32), tf.TensorSpec([None], table.key_dtype)]
        self.serve = tf.function(self.search, input_signature=signature)

    @tf.function
    def query(self, keys):
        return self.table.lookup(keys, training=False)

    def search(self, keys, k, allow):
        rows = self.query(keys)
        found = [
            self.table.top_k(rows, k, similarity=self.similarity, exclude=keys),
            self.table.top_k(
                rows[:, 0],
                k,
                similarity=self.similarity,
                exclude=tf.RaggedTensor.from_tensor(keys),
                allow=allow,
            ),
        ]
        return [
            *found[0],
            *found[1],
            self.table.lookup(keys),
            self.table.contains(keys),
            self.table.size(),
        ]


@pytest.mark.parametrize("similarity", ["dot", "cosine"])
@pytest.mark.parametrize(
    ("dtype", "rows", "initializer"),
    [
        ("string", 30, carls.initializers.uniform(-1, 2)),
        ("int64", 30, carls.initializers.normal(0, 2)),
        ("string", 0, carls.initializers.constant([1, 2, 3])),
    ],
)
def test_a_module_gives_the_same_answers_for_any_k(tmp_path, similarity, dtype, rows, initializer):
    def keys(ids):
        ids = tf.constant(ids, tf.int64)
        return ids if dtype == "int64" else tf.where(ids == -1, "", tf.strings.as_string(ids))

    values = gaussian(rows, 3)
    values[10:20] = 0  # Ties, which the smaller key wins.
    table = (
        table_of(
            values,
            keys(np.arange(rows)[::-1] * 3 - 20),
            key_dtype=dtype,
            initializer=initializer,
            seed=-5,
        )
        if rows
        else carls.Table(3, initializer=initializer)
    )
    module, batch, allow = (
        Searcher(table, similarity),
        keys([[4, 7, 1000], [-1, -20, 4]]),
        keys([4, 10, 10, 25, 999]),
    )
    expected = {k: module.serve(batch, k, allow) for k in (1, 12, 50)}
    carls.export(module, tmp_path)
    served = tf.saved_model.load(tmp_path)
    for k, results in expected.items():
        assert_same(served.serve(batch, k, allow), results)
    # The live functions still see the live table.
    table.assign(keys([1000]), [[7, 7, 7]])
    assert module.query(keys([[1000]])).numpy().tolist() == [[[7, 7, 7]]]


class Recommender(keras.Model):
    def __init__(self, table):
        super().__init__()
        self.embed, self.search = DynamicEmbedding(table, combiner="sum"), TopK(table, 3)

    def call(self, inputs):
        return self.search(self.embed(inputs["history"]) * inputs["scale"])


def test_a_subclassed_models_input_types_are_found(tmp_path):
    model = Recommender(table_of(gaussian(9, 2)))
    inputs = {"history": HISTORY, "scale": tf.constant([[1.0], [-2], [3]])}
    expected = model(inputs)
    carls.export(model, tmp_path)
    served = tf.saved_model.load(tmp_path)
    assert_same(served.serve(inputs), expected)


def test_ragged_inputs_and_named_tables(tmp_path):
    config = carls.Table(2).config
    carls.dynamic_embedding_update(names(3), gaussian(3, 2), config, "words")
    keys = keras.Input([None], dtype="string", ragged=True)
    layers = (
        carls.DynamicEmbeddingLookup(config, "words"),
        DynamicEmbedding(carls.get_table("words", config), combiner="sqrtn"),
    )
    model = keras.Model(keys, [layer(keys) for layer in layers])
    carls.export(model, tmp_path)
    batch = tf.ragged.constant([["k0", "unknown", "k2"], []])
    served = tf.saved_model.load(tmp_path)
    results, expected = served.serve(batch), model(batch, training=False)
    assert_same([results[0].values, results[1]], [expected[0].values, expected[1]])


def export_a_large_table(folder):
    """An export holds float32 whatever the table does, so this one can be half its size."""
    table = carls.Table(1024, key_dtype="int64", dtype="float16", optimizer=carls.optimizers.sgd())
    table.add(np.arange(540_000))
    keys = keras.Input([], dtype="int64")
    model = keras.Model(keys, TopK(table, 3)(DynamicEmbedding(table)(keys)))
    carls.export(model, folder)
    batch = np.array([0, 539_999])
    Path(folder, "expected").write_bytes(pickle.dumps((batch, model(batch))))


@pytest.mark.one_store
@pytest.mark.gigabytes(5)
def test_a_table_above_two_gigabytes(tmp_path):
    run_python(tmp_path, code="import sys, test_export as t; t.export_a_large_table(sys.argv[1])")
    batch, expected = pickle.loads((tmp_path / "expected").read_bytes())
    assert_same(serve_elsewhere(tmp_path, batch)[0], expected)
    assert sum(path.stat().st_size for path in tmp_path.glob("variables/*")) > 2**31
    tf.io.gfile.rmtree(tmp_path / "variables")


def test_what_cannot_be_exported_says_why(tmp_path):
    table = table_of(gaussian(3, 2))
    keys = keras.Input([], dtype="string")
    with pytest.raises(ValueError, match="without losses"):
        carls.export(
            keras.Model(keys, SampledSoftmax(table, 2)(DynamicEmbedding(table)(keys), keys)),
            tmp_path,
        )
    module = tf.Module()
    module.serve = tf.function(table.lookup).get_concrete_function(tf.TensorSpec([], tf.string))
    with pytest.raises(ValueError, match="input_signature"):
        carls.export(module, tmp_path)
    with pytest.raises(ValueError, match="CarlsLookup"):
        carls.export(module, tmp_path, input_signature=[tf.TensorSpec([], tf.string)])
    with pytest.raises(TypeError, match="model is 3"):
        carls.export(3, tmp_path)


KEYS = tf.TensorSpec([None], tf.string)


class Catalogue(tf.Module):
    def __init__(self):
        self.table = table_of(gaussian(9, 2))
        self.search = TopK(self.table, 2)

    @tf.function(input_signature=[KEYS, tf.TensorSpec([], tf.int32)])
    def similar(self, items, k):
        return self.table.top_k(self._rows(items), k)

    @tf.function(input_signature=[{"user id": KEYS, "scale": tf.TensorSpec([], name="factor")}])
    def recommend(self, features):
        return self._search(self.table.lookup(features["user id"], True) * features["scale"])

    @tf.function(input_signature=[KEYS])
    def _rows(self, keys):
        return self.table.lookup(keys, training=False)

    @tf.function
    def _search(self, rows):
        return self.search(rows)[::-1]


class ServedCatalogue(Catalogue):
    @tf.function(input_signature=[KEYS])
    def serve(self, items):
        return self.table.contains(items)

    @tf.function(input_signature=[KEYS])
    def learn(self, items):
        self.table.add(items)


def exported(model, path, **options):
    carls.export(model, path, **options)
    return tf.saved_model.load(path)


def meta_graph(path):
    return SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0]


def names_in(path, signature):
    found = meta_graph(path).signature_def[signature]
    return set(found.inputs), set(found.outputs)


@pytest.mark.one_store
def test_every_signature_is_exported_with_its_names(tmp_path):
    module, items, k = Catalogue(), tf.constant(["k1", "k5"]), tf.constant(3)
    served = exported(module, tmp_path)
    assert set(served.signatures) == {"similar", "recommend"}
    assert names_in(tmp_path, "similar") == ({"items", "k"}, {"keys", "scores"})
    expected = module.similar(items, k)
    assert_same(served.similar(k=3, items=["k1", "k5"]), expected)
    assert_same(served.signatures["similar"](items=items, k=k), expected._asdict())

    assert names_in(tmp_path, "recommend")[0] == {"user_id", "factor"}
    scale = tf.constant(-1.0)
    scores, keys = module.recommend(features := {"user id": items, "scale": scale})
    assert_same(served.recommend(features=features), [scores, keys])
    assert_same(
        served.signatures["recommend"](user_id=items, factor=scale),
        {"output_0": scores, "output_1": keys, "keys": keys, "scores": scores},
    )


@pytest.mark.one_store
def test_a_signature_that_trains_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="`learn`.*without losses or changes"):
        served = exported(ServedCatalogue(), tmp_path)
    assert set(served.signatures) == {"serve", "serving_default", "similar", "recommend"}
    assert names_in(tmp_path, "serving_default") == ({"items"}, {"output_0"})
    assert served.serve(items=["k1", "new"]).numpy().tolist() == [True, False]


@pytest.mark.one_store
def test_a_modules_only_signature_is_its_default(tmp_path):
    module = tf.Module()
    module.table = table_of([[4]])
    module.embed = tf.function(module.table.lookup, input_signature=[KEYS])
    served = exported(module, tmp_path)
    assert set(served.signatures) == {"embed", "serve", "serving_default"}
    assert served.serve(keys=["k0"]).numpy().tolist() == [[4]]


@pytest.mark.one_store
def test_a_ragged_input_keeps_its_name_and_outputs_may_nest(tmp_path):
    table = table_of(gaussian(9, 2))
    history = keras.Input([None], dtype="string", ragged=True, name="history")
    query = DynamicEmbedding(table, combiner="mean")(history)
    model = keras.Model(history, [TopK(table, 2)(query, exclude=history), query])
    served = exported(model, tmp_path)
    batch = tf.ragged.constant([["k0", "k2"], []])
    (keys, scores), query = model(batch)
    assert_same(
        served.signatures["serve"](history=batch.values, history_1=batch.row_splits),
        {
            "output_0_0": keys,
            "output_0_1": scores,
            "output_1": query,
            "keys": keys,
            "scores": scores,
        },
    )


@pytest.mark.one_store
def test_two_searches_are_not_named_as_one(tmp_path):
    table, query = table_of(gaussian(9, 2)), keras.Input([2])
    carls.export(keras.Model(query, [TopK(table, 2)(query)[0], TopK(table, 3)(query)[1]]), tmp_path)
    assert names_in(tmp_path, "serve")[1] == {"output_0", "output_1"}


@pytest.mark.one_store
def test_the_rows_are_never_copied_and_keys_stay_on_the_cpu(tmp_path):
    carls.export(Catalogue(), tmp_path)
    functions = meta_graph(tmp_path).graph_def.library.function
    nodes = [node for function in functions for node in function.node_def]
    # After one ResourceGather, TensorFlow copies a variable whenever it is read whole.
    gathered = {node.attr["dtype"].type for node in nodes if node.op == "ResourceGather"}
    assert gathered == {tf.string.as_datatype_enum}
    for op in ("LookupTableFindV2", "Fingerprint", "BitwiseXor", "TopKV2"):
        assert {node.device[-5:] for node in nodes if node.op == op} == {"CPU:0"}
    # On another device than the rows, these would fetch them all for each request.
    readers = [node for node in nodes if node.op in ("MatMul", "GatherV2")]
    assert {node.op for node in readers} == {"MatMul", "GatherV2"}
    assert all(not node.device and "ReadVariableOp" in str(node.attr["_class"]) for node in readers)
