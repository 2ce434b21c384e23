"""A bias for each key, against dense TensorFlow and NumPy."""

import pickle
import struct

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from dense_model import DenseModel
from lite.helpers import ask
from support import assert_close, gaussian, names, saved_bytes, table_of, train

import carls_lite
import carls_ops as carls

KEYS, DIM = names(30), 5
ROWS, BIASES = gaussian(30, DIM) / DIM**0.5, gaussian(30, seed=1)
QUERIES = gaussian(4, DIM, seed=2)
POSITIVES = [[b"k1", b"k2"], [b"k7", b""], [b"", b""], [b"k1", b"k29"]]
COSINE = {"similarity": "cosine", "temperature": 0.1}
DOT = {"similarity": "dot", "temperature": 2.0}


def biased(**options):
    table = table_of(ROWS, bias=True, **{"optimizer": carls.optimizers.sgd(0.5)} | options)
    table.assign(KEYS, ROWS, biases=BIASES)
    return table


def trained(**options):
    table = biased(**options)
    train(table, lambda: table.sampled_softmax_loss(POSITIVES, QUERIES, 8, **COSINE))
    return table


def scores_of(table, queries, similarity="dot", temperature=1.0):
    rows, queries = np.float64(table.lookup(KEYS)), np.float64(queries)
    if similarity == "cosine":
        rows, queries = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (rows, queries))
    return queries @ rows.T / temperature + np.asarray(table.biases(KEYS))


def assert_finds(found, scores):
    best = np.argsort(-scores, 1)[:, : found[0].shape[1]]
    assert np.asarray(found[0]).tolist() == np.array(KEYS)[best].tolist()
    assert_close(found[1], np.take_along_axis(scores, best, 1))


class Dense(DenseModel):
    def __init__(self, table, similarity, temperature):
        super().__init__(table, KEYS, similarity, temperature)
        self.biases = tf.Variable(tf.cast(table.biases(KEYS), tf.float64))

    def scores(self, slots, inputs):
        places = tf.constant(slots.keys.numpy()[..., None] == np.array(KEYS), tf.float64)
        return super().scores(slots, inputs) + tf.linalg.matvec(places, self.biases)


def check_step(table, scoring, loss_of, reference_of):
    """Compares a loss, its gradients, and one step of SGD."""
    inputs, temperature = tf.Variable(QUERIES), tf.Variable(scoring["temperature"])
    dense = Dense(table, scoring["similarity"], temperature)
    with tf.GradientTape() as tape:
        expected = reference_of(dense, inputs)
    to_rows, to_biases, *wanted = tape.gradient(
        expected, [dense.rows, dense.biases, inputs, temperature]
    )
    with tf.GradientTape() as tape:
        loss = loss_of(inputs, similarity=scoring["similarity"], temperature=temperature)
    *found, _ = tape.gradient(loss, [inputs, temperature, table.trainable_variables])
    for actual, reference in zip([loss, *found], [expected, *wanted], strict=True):
        assert_close(actual, reference, 1e-4)
    assert_close(table.lookup(KEYS) - ROWS, -0.5 * tf.convert_to_tensor(to_rows), 1e-4)
    assert_close(table.biases(KEYS) - BIASES, -0.5 * to_biases, 1e-4)
    assert_finds(table.top_k(QUERIES, 5), scores_of(table, QUERIES, **scoring))


@pytest.mark.parametrize("objective", ["softmax", "sigmoid", "logits"])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("scoring", [COSINE, DOT], ids=["cosine", "dot"])
def test_a_sampled_loss_trains_the_biases(scoring, shared, objective):
    table, sampler = biased(), carls.samplers.uniform(shared=shared)
    slots = biased().sampled_logits(POSITIVES, QUERIES, 9, sampler=sampler)
    weights = gaussian(4, 9) * (slots.keys.numpy() != b"") * slots.mask.numpy()[:, None]

    def loss_of(inputs, **options):
        arguments, options = (POSITIVES, inputs, 9), options | {"sampler": sampler}
        if objective == "logits":
            return weights * table.sampled_logits(*arguments, **options).logits
        if objective == "sigmoid":
            return table.sampled_sigmoid_loss(*arguments, reduction="none", offset=-1, **options)
        return table.sampled_softmax_loss(*arguments, reduction="none", **options)

    def reference_of(dense, inputs):
        if objective == "logits":
            return weights * (dense.scores(slots, inputs) - slots.log_expected_counts.numpy())
        if objective == "sigmoid":
            return dense.sigmoid_losses(slots, inputs, -1)
        return dense.softmax_losses(slots, inputs, sampler)

    check_step(table, scoring, loss_of, reference_of)


def full_softmax(dense, inputs, labels, count=30):
    slots = carls.SampledLogits(None, None, tf.constant([KEYS[:count]] * 4), None, None)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, dense.scores(slots, inputs))


@pytest.mark.parametrize("how", ["none", "sum", "hardest", "in_batch"])
@pytest.mark.parametrize("scoring", [COSINE, DOT], ids=["cosine", "dot"])
def test_an_exact_loss_trains_the_biases(scoring, how):
    table, labels = biased(), [0, 1, 2, 3]

    def loss_of(inputs, **options):
        if how == "in_batch":  # All counts are equal, so the correction changes nothing.
            return carls.in_batch_softmax_loss(table, KEYS[:4], inputs, reduction="none", **options)
        if how == "hardest":
            options |= {"hardest": 29, "reduction": "none"}
            return table.sampled_softmax_loss(KEYS[:4], inputs, 31, **options)
        return table.softmax_loss(KEYS[:4], inputs, reduction=how, **options)

    def reference_of(dense, inputs):
        losses = full_softmax(dense, inputs, labels, 4 if how == "in_batch" else 30)
        return tf.reduce_sum(losses) if how == "sum" else losses

    if how == "none":
        untrained = table.softmax_loss(KEYS[:4], QUERIES, reduction="none", **scoring)
        assert_close(untrained, reference_of(Dense(table, **scoring), QUERIES))
    check_step(table, scoring, loss_of, reference_of)


@pytest.mark.one_store
def test_the_loss_is_tensorflows_with_biases():
    table, sampler = biased(), carls.samplers.uniform(unique=True)
    slots = biased().sampled_logits([b"k3"], QUERIES[:1], 9, sampler=sampler)
    ids = np.array([KEYS.index(key) for key in slots.keys[0].numpy() if key], np.int64)
    counts = np.exp(slots.log_expected_counts[0].numpy()[slots.keys[0].numpy() != b""])
    expected = tf.nn.sampled_softmax_loss(
        *(ROWS, BIASES, tf.constant([[3]], tf.int64), QUERIES[:1], len(ids) - 1, 30),
        sampled_values=(ids[1:], counts[None, :1], counts[1:]),
    )
    assert_close(table.sampled_softmax_loss([b"k3"], QUERIES[:1], 9, sampler=sampler), expected[0])


def test_the_hardest_are_those_at_the_temperature_of_the_loss():
    table = biased()
    sampler = carls.samplers.uniform(shared=True)
    best = np.argsort(-scores_of(table, QUERIES[:1], **COSINE)[0, 1:])[:5] + 1
    assert set(best) != set(np.argsort(-scores_of(table, QUERIES[:1], "cosine")[0, 1:])[:5] + 1)
    options = COSINE | {"hardest": 5, "sampler": sampler}
    train(table, lambda: table.sampled_softmax_loss(KEYS[:1], QUERIES[:1], 6, **options))
    assert set(np.flatnonzero(table.biases(KEYS).numpy() < BIASES)) == set(best)


@pytest.mark.one_store
@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise_adagrad", "adam", "ftrl"])
def test_a_bias_steps_as_a_row_of_one_value_without_decay(name):
    make = getattr(carls.optimizers, name)
    table = biased(optimizer=make(0.1, weight_decay=0.5))
    alone = table_of(BIASES[:, None], optimizer=make(0.1))
    for _ in range(3):
        dense = Dense(table, **DOT)
        with tf.GradientTape() as tape:
            loss = full_softmax(dense, QUERIES, [0, 1, 2, 3])
        upstream = tf.cast(tape.gradient(loss, dense.biases), tf.float32)
        train(alone, lambda upstream=upstream: upstream * alone.lookup(KEYS)[:, 0])
        train(table, lambda: table.softmax_loss(KEYS[:4], QUERIES, reduction="sum", **DOT))
        assert_close(table.biases(KEYS), alone.lookup(KEYS)[:, 0], 1e-4)
    before = table.biases(KEYS).numpy()
    train(table, lambda: table.lookup(KEYS) + table.lookup([KEYS], combiner="mean"))
    assert np.array_equal(table.biases(KEYS), before)


def test_lookups_and_neighbors_are_those_of_a_table_without_biases():
    results = []
    for table in (biased(), table_of(ROWS, optimizer=carls.optimizers.sgd(0.5))):
        weights, bags = tf.Variable([[1.0, 2.0], [3.0, 4.0]]), [["k1", "new"], ["k2", "k1"]]
        with tf.GradientTape() as tape:
            rows = table.lookup(bags)[:, 1] * table.lookup(bags, combiner="sqrtn", weights=weights)
        to_weights, _ = tape.gradient(rows, [weights, table.trainable_variables])
        found = [table.neighbors(KEYS, 3, similarity=name) for name in ("dot", "cosine")]
        results.append(tf.nest.flatten([rows, to_weights, table.to_tensors(), found]))
    for own, plain in zip(*results, strict=True):
        assert np.array_equal(own, plain)


def test_assign_and_biases():
    table = carls.Table(1, bias=True, dtype="bfloat16")
    table.assign(["a", "b", "a"], [[1], [2], [3]], biases=[1, 2, 3.001])
    table.assign([["c"]], [[[4]]], biases=-1)
    table.remove(["c"])
    table.assign(["b", "d"], [[5], [6]])
    assert table.biases([["a", "b"], ["c", "d"], ["", "e"]]).numpy().tolist() == [
        [3, 2],
        [0, 0],
        [0, 0],
    ]
    ragged = tf.ragged.constant([["a"], [], ["b", "d"]])
    table.assign(ragged, [[1], [2], [3]], biases=tf.ragged.constant([[4.0], [], [5, 6]]))
    assert table.biases(ragged).to_list() == [[4], [], [5, 6]]
    assert tf.function(table.biases)("d") == 6
    table.assign([], [], biases=[])
    for bad, text in (([np.nan], "biases holds nan"), ([1, 2], r"biases has shape \(2,\)")):
        with pytest.raises(ValueError, match=text):
            table.assign(["a"], [[1]], biases=bad)
    spec = tf.TensorSpec(None)
    traced = tf.function(lambda x, b: table.assign(["a"], x, biases=b), [spec, spec])
    for values, biases, text in (([[1]], [np.inf], "finite"), ([[1, 2]], [1], "dimension 2")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=text):
            traced(values, biases)
    assert table.biases("a") == 4


@pytest.mark.one_store
@pytest.mark.parametrize("package", [carls, carls_lite])
def test_a_table_without_biases_has_none_to_read_or_write(package):
    table = package.Table(1)
    for call in (lambda: table.biases(["a"]), lambda: table.assign(["a"], [[1]], biases=0)):
        with pytest.raises(ValueError, match="has no biases"):
            call()
    with pytest.raises(TypeError, match="bias is 1"):
        package.Table(1, bias=1)


def test_searches_add_the_biases():
    table = biased()
    assert_finds(table.top_k(QUERIES, 5), scores_of(table, QUERIES))
    table = trained()
    train(table, lambda: table.lookup(KEYS[:1]))  # It has no temperature to leave behind.
    assert_close(table.score(QUERIES, [KEYS] * 4), scores_of(table, QUERIES, **COSINE))
    assert_finds(table.top_k(QUERIES, 5, similarity="dot"), scores_of(table, QUERIES, "dot", 0.1))
    zeros = np.zeros([1, DIM])
    assert_finds(table.top_k(zeros, 5, fallback=None), table.biases([KEYS]).numpy())
    popular = table.top_k(zeros[0], 3)
    assert np.array_equal(popular.keys, table.most_common(3).keys)
    assert not popular.scores.numpy().any()
    drawn = table.sample(QUERIES[0], 30, temperature=0.5)
    expected = tf.nn.log_softmax(scores_of(table, QUERIES, "cosine", 0.5)[0]).numpy()
    assert_close(drawn.log_probs, expected[[KEYS.index(key) for key in drawn.keys.numpy()]])


def assert_same(copy, table):
    assert np.array_equal(copy.biases(KEYS), table.biases(KEYS))
    assert_finds(copy.top_k(QUERIES, 5), scores_of(table, QUERIES, **COSINE))


def test_saves_and_archives_keep_the_biases_and_the_temperature(tmp_path):
    table, archive = biased(optimizer=carls.optimizers.adam()), carls.Archive(tmp_path / "archive")
    archive.save({"t": table})
    follower = carls_lite.open(tmp_path / "archive")
    train(table, lambda: table.sampled_softmax_loss(POSITIVES, QUERIES, 4, **COSINE))
    archive.save({"t": table})
    follower.refresh()
    table.save(path := tmp_path / "table")
    copies = [carls.Table(DIM, bias=True, optimizer=carls.optimizers.adam()) for _ in range(2)]
    archive.restore({"t": copies[0]})
    checkpoint = tf.train.Checkpoint(t=table).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(t=copies[1]).read(checkpoint)
    carls_lite.Archive(tmp_path / "archive").restore(light := carls_lite.Table(DIM, bias=True))
    copies += [carls.Table.load(path), pickle.loads(pickle.dumps(table)), carls_lite.open(path)]
    for copy in (*copies, follower, light):
        assert_same(copy, table)

    plain = table_of(ROWS, optimizer=carls.optimizers.adam())
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"has biases, but .* has none"):
        plain.restore(path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="has no biases"):
        table.restore(plain.snapshot())
    with pytest.raises(Exception, match="bias=True, but"):
        archive.restore({"t": plain})


def test_a_waiting_gradient_keeps_its_temperature():
    table = trained(auto_apply=False)
    copy = pickle.loads(pickle.dumps(table))
    norm = table.gradient_norm()
    table.apply_gradients()
    copy.apply_gradients()
    steps = np.c_[table.lookup(KEYS) - ROWS, table.biases(KEYS) - BIASES]
    assert_close(norm, np.linalg.norm(steps) / 0.5)
    assert_same(copy, table)


@pytest.mark.one_store
def test_only_a_save_with_biases_needs_a_newer_reader():
    versions = [struct.unpack_from("<I", saved_bytes(t), 20) for t in (biased(), table_of(ROWS))]
    assert versions == [(7,), (6,)]


def test_parquet_and_pandas_have_a_column_of_biases(tmp_path):
    table = biased()
    table.save_parquet(path := tmp_path / "rows.parquet")
    for frame in (table.to_pandas(), pd.read_parquet(path)):
        assert list(frame) == ["key", "count", "vector", "bias"]
        assert np.array_equal(frame["bias"], table.biases(frame["key"]))
        assert np.array_equal(np.stack(frame["vector"]), table.lookup(frame["key"]))
    assert np.array_equal(carls.Table.load_parquet(path).biases(KEYS), BIASES)
    assert not carls.Table.load_parquet(path, bias=False).config.bias
    frame.assign(bias=np.inf).to_parquet(path)
    with pytest.raises(ValueError, match="bias is not finite"):
        carls.Table.load_parquet(path)
    table.save_projector(tmp_path)
    assert np.loadtxt(next(tmp_path.glob("*.vectors.tsv"))).shape == ROWS.shape


@pytest.mark.one_store
def test_a_light_table_assigns_biases(tmp_path):
    light = carls_lite.Table(DIM, bias=True)
    light.assign(KEYS, ROWS, biases=BIASES)
    light.assign(["k0", "new"], [ROWS[0], ROWS[0]])
    assert light.biases([["k0", "new", "none"]]).tolist() == [[BIASES[0], 0, 0]]
    light.assign("new", ROWS[0], biases=-99)
    assert light.biases("new") == -99
    assert_finds(light.top_k(QUERIES, 5), scores_of(light, QUERIES))
    for bad, text in ((np.inf, "biases holds inf"), ([1, 2], "biases has shape")):
        with pytest.raises(ValueError, match=text):
            light.assign(KEYS, ROWS, biases=bad)
    light.save(tmp_path / "table")
    assert np.array_equal(carls.Table.load(tmp_path / "table").biases(KEYS), BIASES)


@pytest.mark.one_store
def test_a_server_serves_the_biases_and_replays_them(tmp_path):
    with carls.Server(data_dir=tmp_path) as server:
        trained(name="t", service_address=server.address).flush()
    with carls.Server(data_dir=tmp_path, http_port=0) as server:
        assert_same(carls_lite.connect(server.address, "t"), trained())
        answer = ask(server, "/v1/tables/t/top_k", {"inputs": QUERIES.tolist(), "k": 5})[1]
        assert_close(answer["scores"], trained().top_k(QUERIES, 5).scores)
        with pytest.raises(ValueError, match="bias is False, not True"):
            carls.Table(DIM, name="t", service_address=server.address)


@pytest.mark.one_store
def test_keras_trains_saves_and_exports_the_biases(tmp_path):
    table = biased()
    query, item = keras.Input([DIM]), keras.Input([], dtype="string")
    losses = carls.layers.SampledSoftmax(table, 8, recall_at=[3], **COSINE)(query, item)
    model = keras.Model([query, item], losses)
    model.compile("sgd")
    data = tf.data.Dataset.from_tensors(((QUERIES, KEYS[:4]),))
    model.fit(data, verbose=0, shuffle=False)
    assert (table.biases(KEYS[:4]) != BIASES[:4]).numpy().all()
    model.save(tmp_path / "model.keras")
    assert_same(keras.saving.load_model(tmp_path / "model.keras").layers[-1].table, table)

    class Serving(tf.Module):
        def serve(self, queries):
            searches = [table.top_k(queries, 5, fallback=own) for own in ("popular", None)]
            keys = tf.tile([["k3", "none"]], [tf.shape(queries)[0], 1])
            return (
                searches,
                table.neighbors(keys, 2),
                table.score(queries, keys),
                table.biases(keys),
            )

    carls.export(Serving(), tmp_path / "served", input_signature=[tf.TensorSpec([None, DIM])])
    queries = tf.constant(QUERIES * [[1], [0], [1], [1]], tf.float32)
    loaded = tf.saved_model.load(tmp_path / "served")
    results = loaded.serve(queries), Serving().serve(queries)
    for served, live in zip(*map(tf.nest.flatten, results), strict=True):
        (assert_close if live.dtype == tf.float32 else np.testing.assert_array_equal)(served, live)


def test_the_largest_dim_has_room_for_a_bias():
    table, inputs = carls.Table(16_384, bias=True), gaussian(2, 16_384)
    table.add(["a", "b"])
    train(table, lambda: table.sampled_logits(["a", "b"], inputs, 3).logits[:, 0])
    assert (pickle.loads(pickle.dumps(table)).biases(["a", "b"]) < 0).numpy().all()
