"""The Keras layers."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    SAMPLERS,
    assert_close,
    gaussian,
    names,
    plain_table,
    rows_of,
    state_of,
    table_of,
    train,
)

import carls_ops as carls
from carls_ops.layers import DynamicEmbedding, SampledSigmoid, SampledSoftmax, TopK

EXACT = SAMPLERS["uniform-shared-unique"]
both_losses = pytest.mark.parametrize("kind", [SampledSoftmax, SampledSigmoid])
DATA = {
    "history": tf.constant([["a", "b", ""], ["c", "", ""], ["b", "d", "a"], ["e", "c", ""]] * 2),
    "label": tf.constant(["w", "x", "y", "z"] * 2),
}


@pytest.fixture
def policy(request):
    keras.config.set_dtype_policy(request.param)
    yield request.param
    keras.config.set_dtype_policy("float32")


class Subclassed(keras.Model):
    def __init__(self, embed, loss):
        super().__init__()
        self.embed, self.head = embed, loss

    def call(self, inputs, training=None):
        return self.head(self.embed(inputs["history"]), inputs["label"])


def make_model(style="functional", kind=SampledSoftmax, tied=False):
    inputs_table = carls.Table(8, seed=1)
    embed = DynamicEmbedding(inputs_table, combiner="mean")
    loss = kind(inputs_table if tied else carls.Table(8, seed=2), 6, recall_at=[1, 3])
    if style == "subclassed":
        return Subclassed(embed, loss), embed, loss
    inputs = {
        "history": keras.Input([None], dtype="string", name="history"),
        "label": keras.Input([], dtype="string", name="label"),
    }
    return keras.Model(inputs, loss(embed(inputs["history"]), inputs["label"])), embed, loss


def batches(size=4):
    return tf.data.Dataset.from_tensor_slices(DATA).batch(size)


@functools.cache
def rows_after_a_loop(kind, store):
    """Shards draw other negatives than one table does, so each store has its own."""
    first, second = carls.Table(8, seed=1), carls.Table(8, seed=2)
    loss_of = second.sampled_softmax_loss if kind is SampledSoftmax else second.sampled_sigmoid_loss
    for batch in batches().repeat(15):
        lengths = tf.math.count_nonzero(batch["history"], 1, keepdims=True, dtype=tf.float32)
        with tf.GradientTape() as tape:
            query = tf.reduce_sum(first.lookup(batch["history"]), 1) / lengths
            loss = loss_of(batch["label"], query, 6)
        tape.gradient(loss, second.trainable_variables)
    return first.to_tensors()[1], second.to_tensors()[1]


@both_losses
@pytest.mark.parametrize("style", ["functional", "subclassed"])
@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 3}, {"run_eagerly": True}], ids=str
)
def test_fit_equals_a_loop_over_the_tables_and_logs_no_false_recall(store, kind, style, options):
    model, embed, loss = make_model(style, kind)
    model.compile(**options)
    history = model.fit(
        batches(), epochs=15, validation_data=batches(), validation_freq=5, verbose=0
    ).history
    assert set(history) == {"loss", "val_loss", "val_recall_at_1", "val_recall_at_3"}
    assert history["val_recall_at_1"][-1] == 1
    assert model.evaluate(batches(), verbose=0)[1:] == [1, 1]
    assert model.predict(batches(3), verbose=0).shape == (8,)
    for layer, expected in zip((embed, loss), rows_after_a_loop(kind, store), strict=True):
        assert layer.table.step == 30
        assert_close(layer.table.to_tensors()[1], expected, 1e-4)


def test_jit_compile_falls_back_with_a_warning():
    model, embed, _ = make_model()
    with pytest.warns(UserWarning, match="jit_compile"):
        model.compile(jit_compile=True)
    model.fit(batches(), verbose=0)
    assert embed.table.step == 2


@pytest.mark.parametrize("ragged", [False, True])
def test_a_sequential_model_whose_only_weights_are_a_table_trains(ragged):
    table = carls.Table(1, key_dtype="int64", padding_key=0, optimizer=carls.optimizers.sgd(0.4))
    model = keras.Sequential(
        [keras.Input([None], dtype="int64", ragged=ragged), DynamicEmbedding(table, combiner="sum")]
    )
    model.compile(loss="mse")
    keys = tf.ragged.constant([[2**60, 5], [5]] * 30, tf.int64)
    keys = keys if ragged else keys.to_tensor().numpy()
    model.fit(keys, np.float32([[3], [1]] * 30), batch_size=2, epochs=2, shuffle=False, verbose=0)
    np.testing.assert_allclose(table.lookup([2**60, 5]), [[2], [1]], atol=0.01)
    np.testing.assert_allclose(model.predict(keys[:2], verbose=0), [[3], [1]], atol=0.01)


def test_a_call_without_training_trains_and_reads_as_inference():
    layer = DynamicEmbedding(plain_table(1, initializer=carls.initializers.uniform(1, 3)))
    assert train(layer, lambda: layer(tf.constant(["a"]))) == [[2]]
    train(layer, lambda: layer(tf.constant(["b"]), training=False))
    assert list(rows_of(layer.table)) == [b"a"]


@pytest.mark.parametrize(("combiner", "divisor"), [("sum", 1), ("mean", 3), ("sqrtn", 3**0.5)])
@pytest.mark.parametrize(
    "form",
    [
        tf.constant,
        np.array,
        list,
        lambda keys: tf.RaggedTensor.from_tensor(tf.constant(keys), padding=""),
    ],
)
def test_a_combiner_counts_unknown_keys_but_not_padding(combiner, divisor, form):
    layer = DynamicEmbedding(table_of([[1, 2], [3, 4]]), combiner=combiner)
    rows = layer(form([["k0", "unknown", "k1", ""], [""] * 4]), training=False)
    assert_close(rows, [[4 / divisor, 6 / divisor], [0, 0]])


def test_ragged_keys_give_ragged_rows_and_losses():
    table = table_of(gaussian(5, 2))
    keys = tf.ragged.constant([["k0", "k1"], [], ["k2"]])
    losses = SampledSoftmax(table, 4)(DynamicEmbedding(table)(keys), keys, training=False)
    assert losses.row_lengths().numpy().tolist() == [2, 0, 1]
    assert_close(
        losses.values, table.softmax_loss(keys.values, table.lookup(keys.values), reduction="none")
    )


def test_the_mask_reaches_stock_layers():
    model = keras.Sequential(
        [
            keras.Input([None], dtype="string"),
            DynamicEmbedding(table_of([[2], [4]])),
            keras.layers.GlobalAveragePooling1D(),
        ]
    )
    assert model(tf.constant([["k0", "k1", "", ""]])) == [[3]]


@both_losses
@pytest.mark.parametrize("training", [True, False])
def test_a_position_that_keras_masks_has_mask_zero(kind, training):
    table = table_of(gaussian(6, 3))
    tokens, labels = keras.Input([None], dtype="string"), keras.Input([None], dtype="string")
    states = keras.layers.Dense(3)(DynamicEmbedding(table)(tokens))
    model = keras.Model([tokens, labels], kind(table, 4)(states, labels))
    batch = [
        tf.constant([["k0", "k1", ""], ["k2", "", ""]]),
        tf.constant([["k1", "k2", "new"], ["k3", "new", "new"]]),
    ]
    losses = train(model, lambda: model(batch, training=training))
    assert (losses.numpy() > 0).tolist() == [[True, True, False], [True, False, False]]
    assert_close(sum(model.losses), tf.reduce_sum(losses) / 3)
    assert not table.contains("new")


def test_weights_scale_the_losses_and_the_step():
    table, twin = (table_of(gaussian(6, 3), optimizer=carls.optimizers.sgd(1)) for _ in range(2))
    positives, inputs, weights = (
        tf.constant(["k0", "", "k2"]),
        gaussian(3, 3),
        np.float32([2, 5, 0.5]),
    )
    layer = SampledSoftmax(table, 4)
    with tf.GradientTape() as tape:
        losses = layer(inputs, positives, sample_weight=weights, training=True)
    tape.gradient(layer.losses, layer.trainable_variables)
    halves = train(
        twin,
        lambda: twin.sampled_softmax_loss(positives, inputs, 4, reduction="none") * weights / 2,
    )
    assert_close(losses, 2 * halves)
    assert_close(layer.losses, [tf.reduce_sum(halves)])
    assert_close(table.to_tensors()[1], twin.to_tensors()[1])


@both_losses
def test_recall_is_weighted_and_leaves_out_what_is_excluded(kind):
    layer = kind(table_of([[4], [3], [2], [1]]), 4, recall_at=[1, 2, 9])
    positives = tf.ragged.constant([["k1"], ["k0", "k3", "k0"], [], ["k2", "unknown"]])
    exclude = tf.ragged.constant([[], [], [], ["k0", "k1"]])
    layer(
        tf.ones([4, 1]),
        positives,
        sample_weight=tf.constant([1.0, 2, 7, 1]),
        exclude=exclude,
        training=False,
    )
    assert {metric.name: metric.result() for metric in layer.metrics} == {
        "recall_at_1": (0 + 2 * 0.5 + 0.5) / 4,
        "recall_at_2": (1 + 2 * 0.5 + 0.5) / 4,
        "recall_at_9": (1 + 2 * 1 + 0.5) / 4,
    }


def test_the_softmax_layer_reports_the_exact_loss_at_inference():
    table, inputs, labels = table_of(gaussian(50, 3)), gaussian(2, 3), tf.constant(["k1", "new"])
    layer = SampledSoftmax(table, 2)
    layer(inputs, labels, training=False)
    assert_close(layer.losses, [table.softmax_loss(labels, inputs)])


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize("tied", [False, True])
def test_a_frozen_layer_trains_no_row_and_passes_gradients_on(frozen, tied):
    model, *layers = make_model(tied=tied)
    layers[1].table.add(["other"])
    layers[frozen].trainable = False
    model.compile()
    model.fit(batches(), verbose=0)
    for number, (layer, key) in enumerate(zip(layers, ["a", "w"], strict=True)):
        assert layer.table.counts(key) == (0 if number == frozen else 2 + 2 * (key == "a"))
    moved = layers[1 - frozen].table.lookup("aw"[1 - frozen])
    assert (
        (moved != carls.Table.from_proto(layers[1 - frozen].table.config).lookup("aw"[1 - frozen]))
        .numpy()
        .all()
    )


class DenseRows(keras.layers.Layer):
    def __init__(self, values):
        super().__init__(dtype="float32")
        self.rows = self.add_weight(values.shape, keras.initializers.Constant(values))


class DenseEmbedding(DenseRows):
    def call(self, keys):
        return tf.one_hot(keys, 6) @ self.rows


class DenseSoftmax(DenseRows):
    def call(self, inputs, labels):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            labels, tf.matmul(inputs, self.rows, transpose_b=True)
        )
        self.add_loss(tf.reduce_mean(losses))
        return losses


def in_key_order(table):
    keys, values = table.to_tensors()
    return tf.gather(values, np.argsort(keys))


PAIRS = [np.arange(6), np.array([1, 1, 0, 5, 3, 2])]
TWIN_ROWS = gaussian(2, 6, 4) / 2


def fitted_twin(embed, loss, epochs, eager=False, loss_scale_factor=None, initial_scale=None):
    """With an `initial_scale`, the scale is set too high after the first epoch."""
    keys, labels = keras.Input([], dtype="int64"), keras.Input([], dtype="int64")
    mixed = keras.layers.Dense(4, kernel_initializer="identity")(embed(keys))
    model = keras.Model([keys, labels], loss(mixed, labels))
    optimizer = keras.optimizers.SGD(0.1, loss_scale_factor=loss_scale_factor)
    if initial_scale:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale)
    model.compile(optimizer, run_eagerly=eager)
    if initial_scale:
        model.fit(PAIRS, verbose=0, shuffle=False)
        model.optimizer.dynamic_scale.assign(2.0**22)
    model.fit(PAIRS, epochs=epochs, verbose=0, shuffle=False)
    return model


def fitted_tables(**options):
    rule = carls.optimizers.sgd(0.1)
    tables = [table_of(rows, np.arange(6), key_dtype="int64", optimizer=rule) for rows in TWIN_ROWS]
    fitted_twin(DynamicEmbedding(tables[0]), SampledSoftmax(tables[1], 9, sampler=EXACT), **options)
    return tables


@functools.cache
def fitted_dense(policy, **options):
    """Returns the same model on dense weights, which is the same for every store."""
    return fitted_twin(DenseEmbedding(TWIN_ROWS[0]), DenseSoftmax(TWIN_ROWS[1]), **options)


@pytest.mark.parametrize(
    ("policy", "options", "tolerance"),
    [
        ("float32", {}, 1e-5),
        ("float32", {"loss_scale_factor": 128}, 1e-5),
        ("mixed_float16", {}, 2e-3),
        ("mixed_bfloat16", {}, 2e-2),
    ],
    indirect=["policy"],
)
def test_mixed_precision_and_loss_scaling_equal_a_dense_model(policy, options, tolerance):
    tables, dense = fitted_tables(epochs=8, **options), fitted_dense(policy, epochs=8, **options)
    assert_close(in_key_order(tables[0]), dense.weights[0], tolerance)
    assert_close(in_key_order(tables[1]), dense.weights[-1], tolerance)


@pytest.mark.parametrize("policy", ["mixed_float16"], indirect=True)
@pytest.mark.parametrize("eager", [False, True])
def test_a_scaled_step_that_overflows_is_skipped_by_every_table(policy, eager):
    options = {"epochs": 11, "initial_scale": 2.0 ** (4 if eager else 23)}
    tables, dense = fitted_tables(eager=eager, **options), fitted_dense(policy, **options)
    taken = int(dense.optimizer.inner_optimizer.iterations)
    assert 1 < taken < 12
    assert [int(table.step) for table in tables] == [taken, taken]
    assert_close(in_key_order(tables[0]), dense.weights[0], 2e-3)
    assert_close(in_key_order(tables[1]), dense.weights[-1], 2e-3)


@pytest.mark.parametrize("uses_optimizer", [False, True])
def test_scaled_gradients_are_not_lost_where_no_optimizer_step_follows(uses_optimizer):
    layer, optimizer = DynamicEmbedding(plain_table(1)), keras.optimizers.SGD()
    for step in range(4):
        with tf.GradientTape() as tape:
            loss = 64 * (layer(tf.constant("a"), training=True)[0] + sum(layer.losses))
        gradients = tape.gradient(loss, layer.trainable_variables)
        if uses_optimizer and step % 3 == 0:
            optimizer.apply(gradients, layer.trainable_variables)
    assert rows_of(layer.table) == {b"a": [-4]}


def test_top_k_in_a_functional_model():
    table = table_of(gaussian(20, 3))
    history = keras.Input([None], dtype="string")
    query = DynamicEmbedding(table, combiner="sum")(history)
    model = keras.Model(
        history,
        TopK(table, 4, similarity="cosine")(query, exclude=history, allow=tf.constant(names(9))),
    )
    batch = tf.constant([["k1", "k2"], ["k3", ""]])
    keys, scores = model.predict(batch, verbose=0)
    expected = table.top_k(
        tf.reduce_sum(table.lookup(batch), 1), 4, similarity="cosine", exclude=batch, allow=names(9)
    )
    np.testing.assert_array_equal(keys, expected.keys)
    np.testing.assert_array_equal(scores, expected.scores)


@pytest.mark.parametrize("style", ["functional", "subclassed"])
@pytest.mark.parametrize("restore", [True, False])
def test_early_stopping_restores_the_best_tables(style, restore):
    model, embed, loss = make_model(style)
    model.compile()
    states = []

    def record(epoch, logs):
        logs["score"] = [1, 5, 2, 3, 9][epoch]
        states.append([state_of(embed.table), state_of(loss.table)])

    stop = carls.callbacks.EarlyStopping(
        "score", mode="max", patience=2, restore_best_weights=restore
    )
    model.fit(
        batches(),
        epochs=5,
        verbose=0,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=record), stop],
    )
    assert len(states) == 4
    assert [state_of(embed.table), state_of(loss.table)] == states[1 if restore else 3]


def test_carls_layer_adds_and_trains_but_not_at_inference():
    config = plain_table(1).config
    model = keras.Sequential(
        [keras.Input([1], dtype="string"), carls.DynamicEmbeddingLookup(config, "words")]
    )
    model.compile(loss="mae")
    model.fit(tf.constant([["a"]]), np.float32([[[9]]]), epochs=3, verbose=0)
    assert model.predict(tf.constant([["a"], ["b"]]), verbose=0).tolist() == [[[3]], [[0]]]
    model(tf.constant([["c"]]))
    assert rows_of(carls.get_table("words", config)) == {b"a": [3], b"c": [0]}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: DynamicEmbedding(3), TypeError, "table is 3"),
        (lambda t: DynamicEmbedding(t, combiner="max"), ValueError, "combiner is 'max'"),
        (lambda t: DynamicEmbedding(t)(tf.constant([1])), TypeError, "keys has dtype int32"),
        (lambda t: SampledSoftmax(t, 0), ValueError, "num_samples is 0"),
        (lambda t: SampledSoftmax(t, 2, recall_at=[0]), ValueError, "recall_at is 0"),
        (lambda t: SampledSoftmax(t, 2, recall_at=5), TypeError, "recall_at is 5"),
        (lambda t: SampledSigmoid(t, 2, offset="a"), TypeError, "offset is 'a'"),
        (
            lambda t: SampledSoftmax(t, 2)(keras.Input([5]), keras.Input([], dtype="string")),
            ValueError,
            "last dimension 5",
        ),
        (
            lambda t: SampledSoftmax(t, 2)(
                tf.ones([2, 2]), tf.constant(["a", "b"]), sample_weight=tf.ones([2, 1])
            ),
            ValueError,
            "sample_weight has shape",
        ),
        (lambda t: TopK(t, 0), ValueError, "k is 0"),
        (lambda t: TopK(t, 1, similarity="l2"), ValueError, "similarity is 'l2'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(carls.Table(2))
