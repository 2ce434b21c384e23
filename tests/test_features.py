"""`FeatureEmbedding`, against the same features looked up one by one."""

import itertools
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from servers import PlainClient, Proxy, counter, value_of
from support import assert_close, eager_and_traced, plain_table, rows_of, train, unsharded

import carls_ops as carls
from carls_ops import Feature, service_pb2
from carls_ops.layers import FeatureEmbedding

one_store = pytest.mark.one_store
INPUTS = {
    "user": tf.constant(["ann", "b|\\o:b", "", "ann"]),
    "age": tf.constant([[30], [-1], [2**62], [-7]], tf.int64),
    "genres": tf.ragged.constant([["war", b"\xff:"], ["war"], ["noir"], []]),
    "history": tf.constant([[7, 12, -1], [7, -1, -1], [-1, -1, -1], [1, 2, 7]], tf.int64),
    "stars": tf.constant([[5.0, 2, 0], [1, 0, 0], [0, 0, 0], [3, 3, 1]]),
}


def make_features():
    words = carls.Table(3, seed=1, name="words")
    ids = carls.Table(5, seed=2, name="ids", key_dtype="int64", dtype="float16")
    return {
        "user": Feature(words, prefix="u:"),
        "history": Feature(ids, combiner="mean", weights="stars"),
        "genres": Feature(words, combiner="sqrtn"),
        "age": Feature(ids, prefix="age"),
        "taste": Feature(
            words, cross=["user", "history", "genres"], combiner="sum", weights="stars"
        ),
        "who": Feature(ids, cross=["user", "age"], prefix="who"),
    }


def one_by_one(features):
    def rows(name, feature):
        keys = feature.keys(*(INPUTS[own] for own in feature.cross or [name]))
        weights = INPUTS.get(feature.weights)
        if name == "taste":  # Each of a history's weights goes with all the genres.
            lengths = tf.repeat(INPUTS["genres"].row_lengths(), 3)
            weights = keys.with_values(tf.repeat(tf.reshape(weights, [-1]), lengths))
        return feature.table.lookup(keys, combiner=feature.combiner, weights=weights)

    return {name: rows(name, feature) for name, feature in features.items()}


def joined(rows, features):
    return tf.concat([tf.reshape(rows[name], [4, -1]) for name in features], 1)


def make_model():
    inputs = {
        name: keras.Input(part.shape[1:], dtype=part.dtype.name, name=name, ragged=name == "genres")
        for name, part in INPUTS.items()
    }
    rows = FeatureEmbedding(make_features(), concatenate=True, name="embed")(inputs)
    model = keras.Model(inputs, keras.layers.Dense(1)(rows))
    model.compile("sgd", "mse")
    return model


@eager_and_traced
@pytest.mark.parametrize("concatenate", [False, True])
def test_the_layer_reads_and_trains_as_separate_lookups(wrap, concatenate):
    features, others = make_features(), make_features()
    layer = FeatureEmbedding(features, concatenate=concatenate)
    pull = np.random.default_rng(0).standard_normal((4, 24), np.float32)

    def pulled():
        rows = layer(INPUTS, training=True)
        return pull * (rows if concatenate else joined(rows, features))

    found = wrap(train)(layer, pulled)
    both = tf.Module()
    both.tables = [others[name].table for name in ("user", "age")]
    assert_close(found, train(both, lambda: pull * joined(one_by_one(others), others)))
    for name in ("user", "age"):
        table, other = features[name].table, others[name].table
        keys, values = other.to_tensors()
        assert (table.step, len(table)) == (1, len(other))
        assert np.array_equal(table.counts(keys), other.counts(keys))
        assert_close(table.lookup(keys), values, 2**-9)


@one_store
def test_string_keys_are_made_as_the_format_says():
    table = plain_table()
    assert Feature(table, prefix="a:b").keys(["c:d", ""]).numpy().tolist() == [b"a\\:b:c:d", b""]
    cross = Feature(table, cross=["x", "y"])
    assert cross.keys([["a|", "b"]], [[-2, -1]]).numpy().tolist() == [
        [b"a\\||-2", b"", b"b|-2", b""]
    ]


@one_store
def test_integer_keys_are_made_as_the_format_says():
    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def fingerprint(text):
        return int(tf.bitcast(tf.fingerprint([text]), tf.uint64)[0])

    state = fingerprint("p")
    for label in (fingerprint("tea"), 5):
        state = mix(mix((state + 0x9E3779B97F4A7C15) % 2**64) ^ label)
    feature = Feature(plain_table(key_dtype="int64"), prefix="p", cross=["x", "y"])
    assert int(feature.keys(["tea"], [5])[0]) % 2**64 == state


@one_store
@pytest.mark.parametrize("key_dtype", ["string", "int64"])
def test_no_two_prefixes_or_combinations_share_a_key(key_dtype):
    table = plain_table(key_dtype=key_dtype)
    words = ["".join(own) for size in (1, 2, 3) for own in itertools.product("a:|\\", repeat=size)]
    prefixed = [Feature(table, prefix=word).keys(words) for word in words]
    crossed = Feature(table, cross=["x", "y"]).keys([words], [words])
    assert len(set(tf.concat([*prefixed, crossed[0]], 0).numpy())) == 2 * len(words) ** 2


def test_without_a_combiner_the_rows_keep_the_shape_of_the_keys():
    table = plain_table(key_dtype="int64")
    features = {
        "history": Feature(table),
        "genres": Feature(table, prefix="g"),
        "dense": Feature(table, cross=["history", "age"]),
        "ragged": Feature(table, cross=["history", "genres"]),
    }
    layer = FeatureEmbedding(features)
    rows = layer(INPUTS)
    assert rows["history"].shape == rows["dense"].shape == (4, 3, 2)
    assert rows["genres"].row_lengths().numpy().tolist() == [2, 1, 1, 0]
    assert rows["ragged"].row_lengths().numpy().tolist() == [6, 3, 3, 0]
    assert np.array_equal(rows["history"]._keras_mask, INPUTS["history"] != -1)
    symbolic = layer(make_model().input)
    for name, part in rows.items():
        assert part.shape[1:].is_compatible_with(symbolic[name].shape[1:])
        assert symbolic[name].ragged == isinstance(part, tf.RaggedTensor)


@unsharded("each shard has an op")
def test_a_step_has_one_op_each_way_and_joins_no_strings():
    layer = FeatureEmbedding(make_features(), concatenate=True)
    step = tf.function(lambda inputs: train(layer, lambda: layer(inputs, training=True)))
    types = [op.type for op in step.get_concrete_function(INPUTS).graph.get_operations()]
    ours = [name for name in types if name.startswith(("Carls", "String", "AsString"))]
    assert ours == ["CarlsLookupFeatures", "CarlsLookupFeaturesGradient", "CarlsEndPass"]


def test_a_model_is_fitted_saved_copied_and_exported(tmp_path, store):
    model = make_model()
    data = tf.data.Dataset.from_tensors((INPUTS, tf.ones(4))).repeat(3)
    model.fit(data, verbose=0, shuffle=False)
    assert {name: table.step for name, table in carls.tables(model).items()} == {
        "words": 3,
        "ids": 3,
    }
    unseen = INPUTS | {"user": tf.constant(["ann", "b|\\o:b", "eve", ""])}
    expected = model(unseen, training=False)

    carls.export(model, tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    assert_close(served.serve(unseen), expected)
    model.save_weights(tmp_path / "m.weights.h5")
    (fresh := make_model()).load_weights(tmp_path / "m.weights.h5")
    copies = [fresh]
    if store == "local":
        model.save(tmp_path / "m.keras")
        restored = make_model()
        tf.train.Checkpoint(restored).read(
            tf.train.Checkpoint(model).write(tmp_path / "c")
        ).expect_partial()
        copies += [
            keras.models.load_model(tmp_path / "m.keras"),
            pickle.loads(pickle.dumps(model)),
            restored,
        ]
    for copy in copies:
        assert np.array_equal(copy(unseen, training=False), expected)
        features = copy.get_layer("embed").features
        assert features["user"].table is features["taste"].table
        assert features["who"].cross == ("user", "age")


@one_store
def test_a_table_that_another_layer_holds_stays_tied(tmp_path):
    keys, table = keras.Input([], dtype="string"), carls.Table(2)
    rows = FeatureEmbedding({"a": Feature(table)}, name="many")({"a": keys})["a"]
    model = keras.Model(keys, rows + carls.layers.DynamicEmbedding(table, name="one")(keys))
    table.assign(["tea"], [[1, 2]])
    model.save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    assert loaded(tf.constant(["tea"])).numpy().tolist() == [[2, 4]]
    for copy in (loaded, keras.models.clone_model(model)):
        assert copy.get_layer("many").tables == [copy.get_layer("one").table] != [table]


def test_a_frozen_table_or_layer_does_not_train():
    first, second = plain_table(), plain_table()
    layer = FeatureEmbedding(
        {"user": Feature(first), "genres": Feature(second, combiner="sum")}, concatenate=True
    )
    with first.frozen():
        train(layer, lambda: layer(INPUTS))
    layer.trainable = False
    train(first, lambda: layer(INPUTS))
    assert (first.step, second.step) == (0, 1)


@one_store
def test_under_loss_scaling_all_tables_take_or_skip_a_step():
    tables = [plain_table(1), plain_table(1)]
    layer = FeatureEmbedding(dict(zip("ab", map(Feature, tables), strict=True)), concatenate=True)
    inputs = {name: keras.Input([], dtype="string", name=name) for name in "ab"}
    model = keras.Model(inputs, layer(inputs))
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 1024.0)
    model.compile(optimizer, lambda pull, rows: tf.reduce_sum(pull * rows, 1))
    for pull in ([1.0, 2.0], [1.0, 1e38], [1.0, 2.0]):
        model.train_on_batch({name: tf.constant(["k"]) for name in "ab"}, np.float32([pull]))
    assert [rows_of(table) for table in tables] == [{b"k": [-2]}, {b"k": [-4]}]


def on_one_server(address, count=3, **options):
    tables = [
        plain_table(1, name=f"t{n}", service_address=address, **options) for n in range(count)
    ]
    layer = FeatureEmbedding({table.name: Feature(table) for table in tables}, concatenate=True)
    return layer, {table.name: tf.constant(["a"]) for table in tables}


@one_store
def test_a_bundle_that_got_no_answer_is_applied_once():
    with carls.Server() as server:
        proxy = Proxy(server.port)
        layer, inputs = on_one_server(proxy.address, timeout_ms=1000)
        train(layer, lambda: -layer(inputs))
        proxy.deaf = True
        with pytest.raises(tf.errors.DeadlineExceededError, match="Together"):
            layer(inputs)
        proxy.cut()
        assert layer(inputs).numpy().tolist() == [[1, 1, 1]]
        assert [table.step for table in layer.tables] == [1, 1, 1]
        proxy.close()


@one_store
def test_a_step_that_one_table_refuses_does_not_stop_the_others():
    _unbuilt = keras.optimizers.SGD()  # It may yet claim the steps, so they go with the next call.
    with carls.Server() as server:
        layer, inputs = on_one_server(server.address, dtype="float16")
        train(layer, lambda: layer(inputs) * [-1, 1e6, -3])
        with pytest.raises(tf.errors.InvalidArgumentError, match='"t1" would overflow float16'):
            layer(inputs)
        assert layer(inputs).numpy().tolist() == [[1, 0, 3]]


@one_store
def test_other_clients_see_the_last_step_of_fit_on_two_servers():
    with carls.Server() as first, carls.Server() as second:
        tables = [
            counter(first, "a"),
            counter(first, "b"),
            counter(second, "c"),
            plain_table(1, name="d"),
        ]
        inputs = {name: keras.Input([], dtype="string", name=name) for name in "abcd"}
        layer = FeatureEmbedding({table.name: Feature(table) for table in tables}, concatenate=True)
        model = keras.Model(inputs, layer(inputs))
        model.compile("sgd", lambda _, rows: -tf.reduce_sum(rows, 1))
        model.train_on_batch({name: tf.constant(["a"]) for name in inputs}, np.zeros(1))
        others = [counter(first, "a"), counter(first, "b"), counter(second, "c"), tables[3]]
        assert [value_of(table) for table in others] == [1, 1, 1, 1]


@one_store
def test_a_bundle_holds_only_steps_and_pools():
    with carls.Server() as server:
        parts = [service_pb2.Part(method="Restore"), service_pb2.Part(method="Pool")]
        replies = PlainClient(server.address)("Together", service_pb2.Parts(parts=parts))[0].parts
    assert b"must be Apply or Pool" in replies[0].error
    assert b"no table" in replies[1].error


@one_store
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"combiner": "max"}, ValueError, "'max'"),
        ({"prefix": ""}, ValueError, "prefix is ''"),
        ({"prefix": 7}, TypeError, "prefix is 7"),
        ({"cross": "ab"}, TypeError, "cross is 'ab'"),
        ({"cross": ["a"]}, ValueError, "two or more"),
        ({"cross": ["a", "a"]}, ValueError, "each once"),
        ({"weights": "w"}, ValueError, "weights needs one"),
        ({"weights": [1], "combiner": "sum"}, TypeError, "name of an input"),
    ],
)
def test_a_bad_feature_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        Feature(plain_table(), **options)


@one_store
@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("city", {}, ValueError, "reads the input 'city', but inputs has only"),
        ("user", {"combiner": "sum"}, ValueError, "whole batch"),
        ("genres", {}, ValueError, "give the feature a combiner"),
        ("history", {"prefix": "h"}, ValueError, "give the feature a combiner"),
        ("age", {}, TypeError, "has string keys"),
        ("stars", {"prefix": "s"}, TypeError, "float32"),
        ("x", {"cross": ["user", "short"]}, tf.errors.InvalidArgumentError, "4 and 1 examples"),
        ("user", {"prefix": "p" * 2**16}, tf.errors.InvalidArgumentError, "65540"),
        (
            "x",
            {"cross": ["long", "again"], "combiner": "sum"},
            tf.errors.InvalidArgumentError,
            "1.6e.09 keys",
        ),
    ],
)
def test_bad_inputs_are_named(name, options, error, message):
    layer = FeatureEmbedding({name: Feature(plain_table(), **options)}, concatenate=True)
    long = tf.ones([1, 40_000], tf.int64)
    with pytest.raises(error, match=message):
        layer(INPUTS | {"short": tf.constant(["a"]), "long": long, "again": long})


@one_store
def test_the_embedding_layer_takes_weights_as_its_second_argument():
    table = carls.Table(1, initializer=carls.initializers.uniform(1, 3), key_dtype="int64")
    table.assign([0, 1], [[1], [10]])
    layer = carls.layers.DynamicEmbedding(table, combiner="sum")
    keys, weights = (
        keras.Input([None], dtype="int64", ragged=True),
        keras.Input([None], ragged=True),
    )
    model = keras.Model([keys, weights], layer(keys, weights))
    assert model([tf.ragged.constant([[0, 1]], tf.int64), tf.ragged.constant([[2.0, 3.0]])]) == 32
    unknown = tf.constant([[5]])
    assert layer(unknown, training=False) == 2 != layer(unknown, training=True)
    with pytest.raises(ValueError, match=r"weights has shape \(\)"):
        layer(unknown, False)


@one_store
@pytest.mark.parametrize("sparse", [False, True])
def test_lists_of_lists_are_not_concatenated(sparse):
    layer = FeatureEmbedding({"a": Feature(plain_table(), combiner="sum")}, concatenate=True)
    keys = tf.ragged.constant([[["a"], ["b"]]])
    with pytest.raises(ValueError, match="one for each example"):
        layer({"a": keys.to_sparse() if sparse else keys})


def test_a_cross_costs_its_keys_and_not_its_padding(tmp_path):
    inputs = {name: keras.Input([None], dtype="int64", name=name) for name in "ab"}
    feature = Feature(plain_table(1), cross=["a", "b"], combiner="sum")
    model = keras.Model(inputs, FeatureEmbedding({"x": feature})(inputs)["x"])
    feature.table.assign(feature.keys([1, 2], [2, 2]), [[1], [10]])
    padded = dict.fromkeys(
        "ab", tf.pad(tf.constant([[1, 2]], tf.int64), [[0, 0], [10**5, 0]], constant_values=-1)
    )
    carls.export(model, tmp_path)
    served = tf.saved_model.load(tmp_path)
    assert model(padded) == served.serve(padded) == 11


@eager_and_traced
def test_inputs_may_be_sparse_or_plain_python(wrap):
    table = plain_table(1)
    table.assign(["a", "7|a", "8|a"], [[1], [10], [100]])
    features = {
        "words": Feature(table, combiner="sum"),
        "x": Feature(table, cross=["id", "words"], combiner="sum"),
    }
    layer, words = FeatureEmbedding(features, concatenate=True), [["a", "a"], [], ["a"]]
    sparse = {"words": tf.ragged.constant(words).to_sparse(), "id": tf.constant([7, 7, 8])}
    for rows in wrap(lambda: [layer({"words": words, "id": np.int32([7, 7, 8])}), layer(sparse)])():
        assert rows.numpy().tolist() == [[2, 20], [0, 0], [1, 100]]


@one_store
def test_a_saved_model_goes_on_training(tmp_path):
    module = tf.Module()
    module.layer = FeatureEmbedding({"a": Feature(plain_table(1), prefix="p", combiner="sum")})
    module.step = tf.function(
        lambda keys: train(module.layer, lambda: module.layer({"a": keys})["a"]),
        [tf.TensorSpec([None, None], tf.string)],
    )
    module.step([["k", "k"]])
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert [loaded.step([["k"]]), loaded.step([["k"]]), module.step([["k"]])] == [-2, -3, -2]
