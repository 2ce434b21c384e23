"""What the samplers draw, and how they correct for it."""

import numpy as np
import pytest
import tensorflow as tf
from servers import tables_on
from support import (
    SAMPLERS,
    assert_close,
    count,
    every_sampler,
    gaussian,
    names,
    repeated,
    table_of,
    train,
)

import carls_ops as carls

ROWS = 24
COUNTS = np.array([200, 0, 37, 5, 1, 90, 0, 12] * 3)
POSITIVES = [["k0", "", ""], ["k5", "k2", "new"], ["k23", "k1", ""]]


def counted_table(values):
    table = table_of(values)
    count(table, np.repeat(names(ROWS), COUNTS))
    return table


def weights_of(name, store):
    """Returns the weight of each row, and then that of a new one."""
    if name.startswith("frequency"):
        return (np.append(COUNTS, 0) + 1.0) ** 0.75
    ranks = np.arange(ROWS + 1)
    if store == "sharded":
        for own in carls.Table(1)._backend._route(tf.constant([*names(ROWS), b"new"]))[1]:
            ranks[own] = np.arange(len(own))
    return np.log((ranks + 2) / (ranks + 1)) if name.startswith("log") else np.ones(ROWS + 1)


def draws(table, positives, inputs, slots, sampler, repeats):
    """Returns the results of many draws, stacked."""

    def draw(_):
        return table.sampled_logits(positives, inputs, slots, sampler=sampler)

    spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, draw(0))
    stacked = repeated(draw, repeats, spec)
    return carls.SampledLogits(*(part.numpy() for part in stacked))


@every_sampler
@pytest.mark.one_store
@pytest.mark.parametrize("slot_count", [8, 20])
def test_a_server_makes_the_same_draws(sampler, slot_count):
    def draw():
        table = counted_table(gaussian(ROWS, 3))
        return draws(table, POSITIVES, gaussian(3, 3), slot_count, sampler, 50)

    expected = draw()
    with tables_on("remote"):
        for found, wanted in zip(draw(), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)


many_draws = pytest.mark.in_process("a server makes the same draws")


def deviations_from_partition(logits, slots, exact):
    sums = np.where(slots.labels == 0, np.exp(logits.astype(float)), 0).sum(-1)
    return np.abs(sums.mean(0) - exact) / (sums.std(0) / np.sqrt(len(sums)))


@every_sampler
@pytest.mark.parametrize("slot_count", [8, 20])
@many_draws
def test_the_partition_rule_holds_and_fails_without_the_correction(sampler, slot_count):
    values, inputs = gaussian(ROWS, 3) / 2, gaussian(3, 3, seed=1)
    slots = draws(counted_table(values), POSITIVES, inputs, slot_count, sampler, 20_000)
    others = [[key.decode() not in own for key in names(ROWS)] for own in POSITIVES]
    exact = (np.exp(inputs @ values.T) * others).sum(1)
    assert deviations_from_partition(slots.logits, slots, exact).max() < 4
    uncorrected = slots.logits + slots.log_expected_counts
    assert deviations_from_partition(uncorrected, slots, exact).max() > 20


@pytest.mark.parametrize("name", [name for name in SAMPLERS if not name.endswith("unique")])
def test_draws_with_replacement_follow_their_weights(name, store):
    table = counted_table(gaussian(ROWS, 2))
    slots = table.sampled_logits([["k5", "new"]], gaussian(1, 2), 200_002, sampler=SAMPLERS[name])
    weights = weights_of(name, store)
    expected = 200_000 * weights / (weights[:ROWS].sum() - weights[5] * ("own" in name))
    keys, log_counts = slots.keys.numpy()[0], slots.log_expected_counts.numpy()[0]
    assert_close(log_counts[:2], np.log(expected[[5, ROWS]]))
    for row, key in enumerate(names(ROWS)):
        hits = keys[2:] == key
        assert abs(hits.sum() - expected[row] * (row != 5)) < 4.5 * expected[row] ** 0.5
        np.testing.assert_allclose(log_counts[2:][hits], np.log(expected[row]), rtol=1e-6)


@pytest.mark.parametrize("name", [name for name in SAMPLERS if name.endswith("unique")])
def test_a_unique_draw_corrects_positives_by_its_own_clock(name, store):
    table = counted_table(gaussian(ROWS, 2))
    slots = table.sampled_logits([["k5", "new"]], gaussian(1, 2), 10, sampler=SAMPLERS[name])
    weights = dict(zip([*names(ROWS), b"new"], weights_of(name, store), strict=True))
    filled = slots.keys.numpy() != b""
    keys = slots.keys.numpy()[filled]
    counts = np.exp(slots.log_expected_counts.numpy()[filled].astype(float))
    assert len(set(keys)) == len(keys) >= 9
    times = -np.log1p(-counts) / [weights[key] for key in keys]
    np.testing.assert_allclose(times, times[0], rtol=1e-4)


@pytest.mark.parametrize("name", SAMPLERS)
def test_slot_layout(name):
    table = counted_table(gaussian(ROWS, 2))
    slots = draws(table, [*POSITIVES, [""] * 3], gaussian(4, 2), 9, SAMPLERS[name], 50)
    assert (slots.mask == [1, 1, 1, 0]).all()
    void = slots.keys == b""
    assert (slots.logits[void] == np.float32(-1e30)).all()
    assert not slots.log_expected_counts[void].any()
    for example, own in enumerate([*POSITIVES, []]):
        own = [key.encode() for key in own if key]
        assert (slots.keys[:, example, : len(own)] == np.array(own, object)).all()
        assert (slots.labels[:, example] == (np.arange(9) < len(own))).all()
        assert not set(own) & set(slots.keys[:, example, len(own) :].flat)
        if "shared" in name:
            assert void[:, example, len(own) : 3].all()
            shared = slots.keys[:, 3, 3:]
            expected = np.where(np.isin(shared, own), b"", shared)
            assert (slots.keys[:, example, 3:] == expected).all()
        else:
            assert not void[:, example].any()


@pytest.mark.parametrize("name", [name for name in SAMPLERS if name.endswith("unique")])
def test_a_draw_of_every_candidate_is_the_exact_softmax(name):
    table, inputs = counted_table(gaussian(ROWS, 3)), gaussian(3, 3)
    table.add(["new"])
    slots = table.sampled_logits(POSITIVES, inputs, 40, sampler=SAMPLERS[name])
    assert not slots.log_expected_counts.numpy().any()
    loss = table.sampled_softmax_loss(POSITIVES, inputs, 40, sampler=SAMPLERS[name])
    assert_close(loss, table.softmax_loss(POSITIVES, inputs))


@every_sampler
def test_a_draw_of_nothing_corrects_nothing(sampler):
    full = table_of(gaussian(9, 2)).sampled_logits(
        [["k0", "k1"]], gaussian(1, 2), 2, sampler=sampler
    )
    empty = carls.Table(2).sampled_logits([["k0", "k1"]], gaussian(1, 2), 5, sampler=sampler)
    assert full.log_expected_counts.numpy().tolist() == [[0, 0]]
    assert empty.log_expected_counts.numpy().tolist() == [[0] * 5]
    assert empty.keys.numpy().tolist() == [[b"k0", b"k1", b"", b"", b""]]


@pytest.mark.parametrize("unique", [False, True])
@pytest.mark.parametrize("heavy_count", [20, 100_000])
@many_draws
def test_a_positive_with_nearly_all_the_weight_is_drawn_around(unique, heavy_count):
    values, inputs = gaussian(12, 2), gaussian(1, 2)
    table = table_of(values)
    count(table, ["k0"] * heavy_count + ["k1"])
    sampler = carls.samplers.frequency(4, shared=False, unique=unique)
    slots = draws(table, ["k0"], inputs, 5, sampler, 20_000)
    assert deviations_from_partition(slots.logits, slots, np.exp(inputs @ values[1:].T).sum()) < 4


@pytest.mark.parametrize(
    "name", ["frequency-shared-unique", "frequency-own-unique", "frequency-own"]
)
@many_draws
def test_draws_around_a_few_huge_counts_keep_the_partition_rule(name):
    rows, draws = 700, 4000
    table = carls.Table(1, key_dtype="int64", seed=0)
    counts = np.arange(rows) % 7
    counts[::70] = np.geomspace(1e7, 1e8, 10)
    table.assign(np.arange(rows), np.zeros([rows, 1]), counts=counts)
    sampler = carls.samplers.frequency(1, shared="shared" in name, unique="unique" in name)
    positives = [70] if "unique" in name else np.arange(0, rows, 70)

    def corrected_counts(_):
        slots = table.sampled_logits([positives], [[0.0]], 40, sampler=sampler)
        weights = tf.exp(slots.logits) * (1 - slots.labels)
        return tf.math.unsorted_segment_sum(weights, slots.keys, rows)

    found = repeated(corrected_counts, draws).numpy()
    found = np.delete(found, positives, 1).astype(float)
    for group in (found, found.sum(1, keepdims=True) / found.shape[1]):
        assert np.all(np.abs(group.mean(0) - 1) <= 6 * group.std(0) / draws**0.5)


def test_many_powers_in_turn_all_follow_the_counts():
    table = counted_table(gaussian(ROWS, 1))
    for power in np.tile(np.linspace(-1, 1, 12), 2):
        count(table, names(5))
        weights = (table.counts(names(ROWS)).numpy() + 1.0) ** power
        found = table.log_expected_counts(names(ROWS), 1, sampler=carls.samplers.frequency(power))
        assert_close(np.exp(found), weights / weights.sum())


@pytest.mark.parametrize("power", [0, 0.75, -0.5, 2])
def test_frequencies_follow_training_growth_and_removal(power):
    random = np.random.default_rng(0)
    table = carls.Table(1, key_dtype="int64", seed=0)
    sampler = carls.samplers.frequency(power)
    for size, removed in [(5, 0), (9, 2), (70, 0), (5000, 100), (5000, 4999), (600, 0), (9, 595)]:
        count(table, random.integers(size, size=3 * size))
        table.add([size + 10_000])
        table.remove(random.permutation(size)[:removed] if removed < size else np.arange(9, 600))
        keys = table.to_tensors()[0].numpy()
        weights = dict(zip(keys, (table.counts(keys).numpy() + 1.0) ** power, strict=True))
        slots = table.sampled_logits([-5], [[0.0]], 1001, sampler=sampler)
        expected = [
            1000 * weights[key] / sum(weights.values()) for key in slots.keys.numpy()[0, 1:]
        ]
        np.testing.assert_allclose(np.exp(slots.log_expected_counts[0, 1:]), expected, rtol=1e-5)


def test_the_default_sampler_is_the_configs_else_frequency():
    def keys(config, **options):
        table = carls.Table.from_proto(config)
        count(table, np.repeat(names(ROWS), COUNTS + 1))
        return table.sampled_logits(["a", "b"], gaussian(2, 2), 30, **options).keys.numpy().tolist()

    config = carls.Table(2).config
    frequency, own = (
        keys(config, sampler=carls.samplers.frequency()),
        keys(config, sampler=SAMPLERS["uniform-own"]),
    )
    assert keys(config) == frequency != own
    config.candidate_sampler_config.CopyFrom(SAMPLERS["uniform-own"])
    assert keys(config) == own


def fit_biases(labels, loss_name, slots, sampler):
    """Trains a score for each class on `labels`, [steps, batch, positives], and averages them."""
    classes = tf.range(labels.max() + 1, dtype=tf.int64)
    table = carls.Table(1, key_dtype="int64", seed=0, optimizer=carls.optimizers.adagrad(0.3, 1e-6))
    table.add(classes)
    loss_of, ones = getattr(table, loss_name), tf.ones([labels.shape[1], 1])

    def step(number):
        batch = tf.gather(labels, number % len(labels))
        train(table, lambda: loss_of(batch, ones, slots, sampler=sampler))
        return table.lookup(classes)[:, 0]

    history = repeated(step, 5000)
    return np.mean(history[2500:], 0)


@every_sampler
@pytest.mark.one_store
@pytest.mark.half_of_the_samplers(0)
def test_sigmoid_scores_are_probabilities_with_thirteen_positives(sampler):
    random = np.random.default_rng(0)
    others = np.argsort(random.random((400, 64, 199)))[..., :13]
    # The last class is the rarest by rank, and nine times in ten a positive.
    others[..., 0] = np.where(random.random((400, 64)) < 0.9, 199, others[..., 0])
    scores = fit_biases(others, "sampled_sigmoid_loss", 100, sampler)
    probabilities = 1 / (1 + np.exp(np.log(200) - scores))
    assert probabilities[199] == pytest.approx(0.9, abs=0.04)
    assert probabilities[:199].mean() == pytest.approx(12.1 / 199, rel=0.1)
