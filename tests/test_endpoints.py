"""A server runs Keras models, and gives Keras's answers."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from lite.helpers import ask, version_of, wait_until
from servers import ServerProcess
from support import ROOT, gaussian, names, table_of

import carls_ops as carls
from carls_ops.layers import DynamicEmbedding, FeatureEmbedding, TopK

pytestmark = pytest.mark.one_store
HISTORIES = [["k1", "k2", "k3"], ["k4"], ["new", "k9", "k1", "k7", "k8"]]


@pytest.fixture
def served(tmp_path, request):
    """Publishes endpoints, and returns a function that asks one."""
    archive, servers = carls.Archive(tmp_path), []

    def publish(model, **endpoints):
        number = archive.save(model, endpoints=endpoints or {"it": model})
        if not servers:
            servers.append(ServerProcess("--follow", tmp_path, "--http-port", 0).start())
        wait_until(lambda: version_of(servers[0]) == number)

        def call(inputs, name="it", status=200, **fields):
            found, reply = ask(servers[0], f"/v1/endpoints/{name}", {"inputs": inputs, **fields})
            assert found == status, reply
            return reply

        return call

    yield publish
    for server in servers:
        server.end()


def items(dim=8, **options):
    return table_of(gaussian(50, dim), name="items", **options)


def padded(lists, width, filler=""):
    return tf.constant([own + [filler] * (width - len(own)) for own in lists])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def assert_same_search(reply, expected):
    keys, scores = (np.asarray(own) for own in expected)
    assert reply["keys"] == [[key.decode() for key in own] for own in keys]
    assert_close(reply["scores"], scores)


def example(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))


@pytest.mark.parametrize("store", ["local", "remote", "sharded"], indirect=True)
def test_a_tower_and_its_search_follow_training(served):
    table, history = items(), keras.Input([5], dtype="string", name="history")
    label = keras.Input([], dtype="string", name="label")
    query = layers.Dense(8, "tanh")(DynamicEmbedding(table, combiner="mean")(history))
    trainer = keras.Model([history, label], carls.layers.SampledSoftmax(table, 9)(query, label))
    trainer.compile(keras.optimizers.Adam(0.1))
    search = keras.Model(history, TopK(table, 4)(query, exclude=history))
    queries, batch = keras.Model(history, query), padded(HISTORIES, 5)
    table.tag(names(50)[::2], "even")
    for _ in range(2):
        trainer.train_on_batch([batch, tf.constant(["k5", "k6", "k7"])])
        call = served(trainer, it=search, query=queries)
        assert_same_search(call({"history": HISTORIES}), search(batch))
        assert_close(call({"history": HISTORIES}, "query")["outputs"], queries(batch))
    more = padded([[*own, "k0", "k6"] for own in HISTORIES], 7)
    assert_same_search(
        call({"history": HISTORIES}, k=7, with_tags="even", exclude=[["k0", "k6"]]),
        table.top_k(queries(batch), 7, with_tags="even", exclude=more),
    )
    assert call({"history": [["k1"]]}, allow=["k1", "k2"])["keys"] == [["k2"]]


def test_the_two_tower_example(served, monkeypatch):
    own = example("two_tower", monkeypatch)
    model = own["TwoTowers"]({f"k{i}": (f"A film ({1990 + i})", "War|Drama") for i in range(30)})
    model.train_step(batch := padded(HISTORIES, 5), tf.constant(["k5", "k6", "k7"]))
    endpoint = model.endpoint(index := model.index(tf.constant(names(30))))
    assert_same_search(served(index, it=endpoint)({"history": HISTORIES}), endpoint(batch))


def test_the_sequence_example(served, monkeypatch):
    own = example("sequence", monkeypatch)
    trainer, endpoint = own["make_models"](items(own["DIM"]))
    batch = padded(HISTORIES, own["LENGTH"])
    trainer.train_on_batch({"movies": batch, "labels": batch[::-1]})
    found = served(trainer, it=endpoint)({"movies": HISTORIES, "seen": HISTORIES})
    assert_same_search(found, endpoint({"movies": batch, "seen": batch}))


def test_the_ranking_example(served, monkeypatch):
    own = example("ranking", monkeypatch)
    given = {
        "user": ["ann", "bo|b", "new"],
        "movie": ["k1", "k2", ""],
        "history": HISTORIES,
        "stars": [[5.0, 2.0, 9.0], [1.0], [3.0] * 5],
        "title": [["the", "end"], [], ["café"]],
        "genres": [["war"], ["war", "drama"], []],
        "year": ["1999", "", "2004"],
        "hour": [0, 23, 7],
        "last_rating": [-1, 8, 3],
    }
    columns = {name: own["as_tensor"](name, values) for name, values in given.items()}
    embed = FeatureEmbedding(own["make_features"]("float16"), concatenate=True)
    model = own["make_model"](embed, columns)
    for _ in range(3):
        model.train_on_batch(columns, tf.constant([1.0, 0.0, 1.0]))
    call = served(model)
    assert_close(call(given)["outputs"], model(columns))
    for change, text in [
        ({"stars": [[5.0], [1.0], [3.0]]}, "must be as long as those of inputs.history"),
        ({"stars": [[1e99] * 3, [1], [1] * 5]}, "not finite"),
        ({"title": [["a"] * 3, [], []]}, "a list of 3, but the model takes at most 2"),
        ({"title": ["the", "end", "x"]}, "a list for each example"),
        ({"hour": [1, 2]}, "has 2 examples, but inputs.genres has 3"),
        ({"hour": [1, 2, 2.5]}, "One of inputs.hour is 2.5"),
        ({"hour": [[1], [2], [3]]}, "has the shape [3, 1], but must have [None]"),
        ({"user": [7, 8, 9]}, "must be a string"),
        ({"user": "ann"}, "a list with an entry for each example"),
        ({"age": [1, 2, 3]}, "but the model takes"),
    ]:
        assert text in call(given | change, status=400)["error"]
    assert "has the field 'k'" in call(given, status=400, k=3)["error"]
    assert "no endpoint 'other'. It has ['it']" in call(given, "other", 404)["error"]


def test_keras_layers_with_masks(served):
    keys = keras.Input([None], dtype="string", name="keys")
    rows = DynamicEmbedding(items())(keys)
    pooled = layers.GlobalAveragePooling1D()(rows)
    outputs = {
        "gru": layers.GRU(4)(rows),
        "lstm": layers.Bidirectional(layers.LSTM(3))(rows),
        "attention": layers.MultiHeadAttention(2, 4)(rows, rows, use_causal_mask=True)[:, 0],
        "convolution": layers.GlobalMaxPooling1D()(layers.Conv1D(4, 2, padding="causal")(rows * 1)),
        "norms": layers.RMSNormalization()(
            layers.BatchNormalization()(layers.Dropout(0.5)(pooled))
        ),
        "gelu": layers.UnitNormalization()(layers.Dense(4, "gelu")(ops.expm1(pooled))),
        "buckets": layers.Embedding(4, 2)(layers.Discretization([-0.5, 0, 0.5])(pooled)),
        "last": layers.Lambda(lambda own: own[:, -1], output_shape=(), dtype="string")(keys),
    }
    model = keras.Model(keys, outputs)
    found, expected = served(model)({"keys": HISTORIES})["outputs"], model(padded(HISTORIES, 5))
    assert found.pop("last") == ["", "", "k8"]
    for name, own in found.items():
        assert_close(own, expected[name])


def test_integer_and_ragged_inputs_and_a_search_that_is_ranked_again(served):
    ids = [2**62 + 1, 7, -5, 12]
    table = table_of(gaussian(4, 3), ids, name="ids", key_dtype="int64", padding_key=0)
    table.tag(ids[1:], "de")
    seen = keras.Input([None], dtype="int64", ragged=True, name="seen")
    market = keras.Input([1], dtype="string", name="market")
    price, shop = keras.Input([2], name="price"), keras.Input([], dtype="int32", name="shop")
    query = DynamicEmbedding(table, combiner="sqrtn")(seen) + DynamicEmbedding(table)(shop)
    keys, _ = TopK(table, 3, similarity="cosine")(query, with_tags=market)
    rows = layers.Flatten()(DynamicEmbedding(table)(keys))
    model = keras.Model(
        [seen, market, price, shop], [keys, layers.Dense(1)(ops.hstack([rows, price]))]
    )
    given = {"seen": [[str(ids[0]), 7], []], "market": ["de", ""], "price": [[1, 2], [3, 4.5]]}
    call = served(model)
    keys, scores = call(given | {"shop": [None, 12]})["outputs"]
    tensors = [tf.ragged.constant([ids[:2], []], tf.int64), tf.constant([["de"], [""]])]
    expected = model([*tensors, tf.constant(given["price"]), tf.constant([0, 12])])
    assert [[int(key) for key in own] for own in keys] == expected[0].numpy().tolist()
    assert all(isinstance(key, str) == (int(key) > 2**53) for own in keys for key in own)
    assert_close(scores, expected[1])
    assert "int32 does not hold" in call(given | {"shop": [1, 2**31]}, status=400)["error"]


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_arithmetic_on_negative_and_large_numbers(served, dtype):
    values = [-7, -6, -1, 0, 5, 9, 10**6 + 1]
    if dtype != "float32":
        values += [np.iinfo(dtype).min + 9, np.iinfo(dtype).max - 9, np.iinfo(dtype).max // 3]
    x = keras.Input([], dtype=dtype, name="x")
    outputs = {
        "mod": [x % 5, x % -5],
        "floor": [x // 3, x // -3],
        "bounds": [ops.maximum(x, 1), ops.minimum(x, 1), ops.clip(x, -2, 2), ops.abs(x)],
        "others": [ops.sign(x), -x, x > 1, ops.max(ops.stack([x, x - 1]), 0)],
        "log": [ops.log1p(ops.abs(ops.cast(x, "float32")))],
    }
    model = keras.Model(x, outputs)
    found = served(items(), it=model)({"x": values})["outputs"]
    expected = model(tf.constant(values, dtype))
    assert_close(found.pop("log"), expected.pop("log"))
    for name, parts in expected.items():
        assert [[int(own) for own in part] for part in found[name]] == [
            [int(own) for own in part] for part in parts
        ], name


def test_constant_and_optional_filters(served):
    table, key = items(), keras.Input([], dtype="string", name="key")
    seen = keras.Input([None], dtype="string", name="seen", optional=True)
    table.tag(names(50)[::2], "even")
    query = DynamicEmbedding(table)(key)
    filters = [{"with_tags": "even"}, {"allow": names(5)}, {"deny": tf.constant(names(40))}]
    models = {
        f"e{n}": keras.Model(key, TopK(table, 3)(query, **own)) for n, own in enumerate(filters)
    }
    call = served(table, it=keras.Model([key, seen], TopK(table, 3)(query, exclude=seen)), **models)
    for name, model in models.items():
        assert_same_search(call({"key": ["k1"]}, name), model(tf.constant(["k1"])))
    row = table.lookup(["k1"])
    assert_same_search(call({"key": ["k1"]}), table.top_k(row, 3))
    assert_same_search(call({"key": ["k1"], "seen": [["k1"]]}), table.top_k(row, 3, deny=["k1"]))
    assert "the model takes" in call({"seen": [["k1"]]}, status=400)["error"]


class Calling(layers.Layer):
    def __init__(self, table, function):
        super().__init__(name="odd_one")
        self.table, self.function = table, function

    def call(self, keys):
        return self.function(self.table, keys)

    def compute_output_spec(self, keys):
        return keras.KerasTensor([None, 8])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda table, keys: table.lookup(tf.strings.lower(keys)), "StringLower reads the text"),
        (lambda table, keys: table.lookup(keys + "x"), "reads the text"),
        (
            lambda table, keys: tf.numpy_function(abs, [table.lookup(keys)], "float32"),
            "needs Tensor",
        ),
        (lambda table, keys: tf.math.digamma(table.lookup(keys)), "ONNX Runtime cannot run it"),
        (lambda table, keys: table.counts(keys), "can only look keys up in table 'items'"),
        (lambda table, keys: table.neighbors(keys, 2).scores, "a search must be top_k"),
        (lambda table, keys: tf.function(table.lookup)(keys), "inside a loop, a branch or a tf.f"),
    ],
)
def test_what_cannot_be_served_is_refused_by_its_layer(tmp_path, function, cause):
    keys = keras.Input([], dtype="string")
    model = keras.Model(keys, layers.Identity()(Calling(items(), function)(keys)))
    with pytest.raises(ValueError, match=f"Layer 'odd_one' cannot be served: .*{cause}"):
        carls.Archive(tmp_path).save(model, endpoints={"it": model})
    assert carls.Archive(tmp_path).versions() == []


def test_other_refusals(tmp_path):
    table, keys = items(), keras.Input([None], dtype="string", ragged=True, name="lists")
    word = keras.Input([], dtype="string")
    known = layers.StringLookup(vocabulary=["a"], name="words")(word)
    count = keras.Input([], dtype="int64")
    for endpoint, match in [
        (keras.Model(count, 7 // count), "divides integers by what may be 0 or -1"),
        (keras.Model(keys, DynamicEmbedding(table)(keys)), "Input 'lists' cannot be served"),
        (keras.Model(word, known), "Layer 'words' cannot be served"),
        (keras.Model(word, DynamicEmbedding(carls.Table(2))(word)), "Give it a name="),
        (type("Own", (keras.Model,), {})(), "its inputs have no names"),
    ]:
        with pytest.raises(ValueError, match=match):
            carls.Archive(tmp_path).save(table, endpoints={"it": endpoint})
