"""The forms in which keys reach the layers."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_models import DATA, fit, string_inputs, warns_of
from support import assert_close, plain_table, rows_of, table_of

import carls_ops as carls
from carls_ops.layers import DynamicEmbedding, FeatureEmbedding, SampledSoftmax, TopK

pytestmark = pytest.mark.one_store
USES = {
    "keys": lambda table, keys: DynamicEmbedding(table)(keys),
    "reshaped": lambda table, keys: DynamicEmbedding(table)(keras.layers.Flatten()(keys)),
    "cast": lambda table, keys: DynamicEmbedding(table)(keras.ops.cast(keys, "int64")),
    "by name": lambda table, keys: carls.DynamicEmbeddingLookup(table.config, "ids")(keys),
    "positives": lambda table, keys: SampledSoftmax(table, 4)(query_for(keys), keys),
    "exclude": lambda table, keys: TopK(table, 1)(query_for(keys), exclude=keys),
    "feature": lambda table, keys: FeatureEmbedding({"id": carls.Feature(table)})({"id": keys}),
    "inner model": lambda table, keys: keras.Sequential([DynamicEmbedding(table)])(keys),
}


def query_for(keys):
    return keras.ops.ones_like(keys, "float32")[:, :2]


def id_table(**options):
    return plain_table(key_dtype="int64", seed=1, **options)


def refuses_id(id_):
    return pytest.raises(tf.errors.InvalidArgumentError, match=rf"(?s)keras.Input.*{id_}")


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_id_that_an_input_would_cut_short_is_refused(use):
    keys = keras.Input([3], dtype="int32")
    with warns_of():
        model = keras.Model(keys, use(id_table(), keys))
        model(np.int64([[1, 2, 2**31 - 1]]))
    with refuses_id(2**31):
        model(np.int64([[1, 2, 2**31]]))


def embedder(dtype="int64", **options):
    keys, table = keras.Input([2], dtype=dtype), id_table(**options)
    model = keras.Model(keys, DynamicEmbedding(table)(keras.ops.cast(keys, "int64")))
    return model, table


@pytest.mark.parametrize("eagerly", [False, True])
@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_in_float_ids_nan_is_padding_and_what_may_have_been_rounded_is_refused(eagerly, dtype):
    model, table = embedder(dtype)
    model.compile(loss="mae", run_eagerly=eagerly)
    fit(model, np.float64([[2**24 - 1, np.nan]]), y=np.ones([1, 2, 2]))
    with refuses_id("1.?67772"):
        fit(model, np.float64([[5, 2**24 + 1]]), y=np.ones([1, 2, 2]))
    assert list(rows_of(table)) == [2**24 - 1]


class Bare(keras.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, keys):
        return self.table.lookup(keys)


@pytest.mark.parametrize(
    "layers",
    [
        lambda table: [DynamicEmbedding(table)],
        lambda table: [keras.Input([], dtype="int64"), DynamicEmbedding(table)],
        lambda table: [keras.Input([], dtype="int64"), Bare(table)],
    ],
)
def test_a_sequential_model_takes_float_ids_in_the_same_way(layers):
    model = keras.Sequential([*layers(table := id_table()), keras.layers.Dense(1)])
    model.compile(loss="mae")
    fit(model, np.float64([5, np.nan]), y=np.ones([2, 1]))
    with refuses_id("1.?67772"):
        fit(model, np.float64([5, 2**24 + 1]), y=np.ones([2, 1]))
    assert list(rows_of(table)) == [5]


@pytest.mark.parametrize("id_", [1.5, np.inf])
def test_a_float_that_is_no_integer_is_no_id(id_):
    with refuses_id(id_):
        embedder()[0].predict(np.float32([[1, id_]]), verbose=0)


def test_narrow_ids_that_the_model_computes_are_left_alone():
    scores = keras.Input([2])
    layer = DynamicEmbedding(table_of([[3], [4]], [0, 1], key_dtype="int64"))
    assert keras.Model(scores, layer(keras.ops.argmax(scores, -1)))(np.float32([[0, 1e30]])) == 4


@pytest.mark.parametrize("padding_key", [-1, 7])
def test_the_gaps_of_a_sparse_batch_are_padding(padding_key):
    model, table = embedder(padding_key=padding_key)
    model.compile(loss="mae")
    fit(model, tf.sparse.from_dense(np.int64([[4, 0]])), y=np.ones([1, 2, 2]))
    assert list(rows_of(table)) == [4]


@pytest.mark.parametrize("keys", [tf.constant(["a", "b"]), keras.Input([], dtype="string")])
def test_a_combiner_does_not_pool_the_batch(keys):
    with pytest.raises(ValueError, match="would pool the whole batch"):
        DynamicEmbedding(carls.Table(2), combiner="mean")(keys)


@pytest.mark.parametrize(
    "keys", [tf.constant([["a"], ["b"]]), np.int64([[2**60], [2**60 + 1]])], ids=["string", "int64"]
)
@pytest.mark.parametrize(
    "kind", [DynamicEmbedding, lambda table: carls.DynamicEmbeddingLookup(table.config, "words")]
)
def test_a_sequential_model_needs_no_input(keys, kind):
    layer = kind(plain_table(1, key_dtype=tf.constant(keys).dtype))
    model = keras.Sequential([layer, keras.layers.Rescaling(2)])
    model.compile(loss="mae")
    model.fit(keys, np.float32([[[9]], [[-9]]]), verbose=0)
    assert sorted(rows_of(layer.table).values()) == [[-1], [1]]
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert each.predict(keys, verbose=0).tolist() == [[[2]], [[-2]]]


def test_a_dict_of_keys_gives_a_dict_of_rows_with_their_masks():
    inputs = {name: keras.Input([None], dtype="string", name=name) for name in ("z", "a")}
    layer = DynamicEmbedding(table_of([[2], [4]], optimizer=carls.optimizers.sgd(1)))
    rows = layer(inputs)
    pool = keras.layers.GlobalAveragePooling1D()
    model = keras.Model(inputs, pool(rows["z"]) + 10 * pool(rows["a"]))
    batch = {"z": tf.constant([["k0", "", ""]]), "a": tf.constant([["k1", ""]])}
    assert model(batch) == [[42]]
    model.compile(loss="mae")
    model.train_on_batch(batch, np.zeros([1, 1]))
    assert (rows_of(layer.table), layer.table.step) == ({b"k0": [1], b"k1": [-6]}, 1)
    assert layer({"outer": {"inner": ["k0"]}})["outer"]["inner"] == [[1]]
    assert layer.compute_output_shape({"a": (None, 3)}) == {"a": (None, 3, 1)}


@pytest.mark.parametrize(
    ("options", "keys"),
    [({"padding_key": b"\xff"}, [b"a", b"\xff"]), ({"key_dtype": "int64"}, np.int64([7, -1]))],
)
def test_a_mask_is_part_of_the_graph_and_is_saved_with_it(options, keys):
    layer = DynamicEmbedding(table_of([[2]], keys[:1], **options))
    tokens = keras.Input([None], dtype=layer.table.key_dtype)
    mean = keras.layers.GlobalAveragePooling1D()(layer(tokens))
    model = keras.Model(tokens, [mean, layer.compute_mask(tokens)])
    for each in (model, pickle.loads(pickle.dumps(model))):
        mean, mask = each(tf.constant(keys)[None])
        assert (mean.numpy().tolist(), mask.numpy().tolist()) == ([[2]], [[True, False]])


@pytest.mark.parametrize(
    ("dtype", "keys"), [("string", ["a", "b"]), ("int64", [0, 7]), ("uint64", [2**63, 7])]
)
@pytest.mark.parametrize("combiner", [None, "mean"])
def test_a_sparse_input_trains_as_a_padded_one(dtype, keys, combiner):
    keys = tf.constant(keys, dtype)
    table = table_of(
        [[2], [4]], keys, key_dtype=dtype.lstrip("u"), optimizer=carls.optimizers.sgd(1)
    )
    inputs = keras.Input([None], dtype=dtype, sparse=True)
    rows = DynamicEmbedding(table, combiner=combiner)(inputs)
    model = keras.Model(inputs, rows if combiner else keras.layers.GlobalAveragePooling1D()(rows))
    batch = tf.SparseTensor([[0, 0], [0, 2]], keys, [1, 4])
    assert model(batch) == [[3]]
    model.compile(loss="mae")
    fit(model, tf.data.Dataset.from_tensors((batch, [[0.0]])))
    assert sorted(rows_of(table).values()) == [[1.5], [3.5]]


class Ranker(keras.Model):
    def __init__(self, embed, loss):
        super().__init__()
        self.embed, self.head = embed, loss

    def call(self, inputs, training=None):
        return self.head(self.embed(inputs["user"]), inputs["item"], exclude=inputs.get("seen"))


@pytest.mark.parametrize("style", ["functional", "subclassed"])
def test_only_the_validation_set_needs_keys_to_exclude(style):
    embed = DynamicEmbedding(table_of([[1]] * 3, ["a", "b", "c"]), trainable=False)
    loss = SampledSoftmax(table_of([[50], [1]], ["best", "x"]), 4, recall_at=[1])
    batch = {"user": DATA["user"], "item": tf.constant(["x"] * 4)}
    validation = tf.data.Dataset.from_tensors({**batch, "seen": tf.constant([["best"]] * 4)})
    if style == "functional":
        inputs = string_inputs()
        inputs["seen"] = keras.Input([None], dtype="string", name="seen", optional=True)
        model = keras.Model(inputs, Ranker(embed, loss).call(inputs))
        batch["seen"] = None
    else:
        model = Ranker(embed, loss)
    model.compile()
    training = tf.data.Dataset.from_tensors(batch)
    assert fit(model, training, validation_data=validation)["val_recall_at_1"] == [1]
    assert_close(model.evaluate(training, verbose=0)[1], 0)
