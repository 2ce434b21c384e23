"""Each sampler reaches its kernel. kernels/sampling/sampler_test.cc has their statistics."""

import numpy as np
import pytest
import tensorflow as tf
from servers import tables_on
from support import (
    SAMPLERS,
    WAYS_TO_DRAW,
    assert_close,
    count,
    every_sampler,
    gaussian,
    names,
    table_of,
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
    drawn = [
        table.sampled_logits(positives, inputs, slots, sampler=sampler) for _ in range(repeats)
    ]
    return carls.SampledLogits(*map(np.stack, zip(*drawn, strict=True)))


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


@pytest.mark.parametrize("name", ["uniform-shared", "log_uniform-own", "frequency-shared"])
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


@pytest.mark.parametrize("name", WAYS_TO_DRAW)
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


def test_many_powers_in_turn_all_follow_the_counts():
    table = counted_table(gaussian(ROWS, 1))
    for power in np.tile(np.linspace(-1, 1, 12), 2):
        count(table, names(5))
        weights = (table.counts(names(ROWS)).numpy() + 1.0) ** power
        found = table.log_expected_counts(names(ROWS), 1, sampler=carls.samplers.frequency(power))
        assert_close(np.exp(found), weights / weights.sum())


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
