"""The functions over a config and a name."""

import numpy as np
import pytest
import tensorflow as tf
from dense_model import DenseModel
from google.protobuf import text_format
from support import assert_close, eager_and_traced, gaussian, names, rows_of, state_of, train

import carls_ops as carls
from carls_ops import candidate_sampling_ops as cs_ops
from carls_ops import context, dynamic_embedding_config_pb2
from carls_ops import dynamic_embedding_ops as de_ops
from carls_ops.candidate_sampling import candidate_sampler_config_builder as builder
from carls_ops.candidate_sampling import candidate_sampler_config_pb2 as sampler_pb2

POSITIVES = [["k1", "", ""], ["k2", "new", "k3"], ["", "", ""]]


def parse(text):
    return text_format.Parse(text, dynamic_embedding_config_pb2.DynamicEmbeddingConfig())


def make_config(sampler=None):
    config = parse("""
        embedding_dimension: 2
        knowledge_bank_config {
          initializer { default_embedding { value: 1 value: 2 } use_deterministic_seed: true }
          extension { [type.googleapis.com/carls.InProtoKnowledgeBankConfig] {} }
        }
        gradient_descent_config { learning_rate: 0.5 sgd {} }
    """)
    if sampler is not None:
        config.candidate_sampler_config.CopyFrom(builder.build_candidate_sampler_config(sampler))
    return config


def filled(name, config):
    de_ops.dynamic_embedding_update(names(9), gaussian(9, 2), config, name)
    return context.get_table(name, config)


@eager_and_traced
def test_a_lookup_adds_its_keys_and_trains_them(wrap):
    config, weight = make_config(), tf.Variable(2.0)

    def step():
        with tf.GradientTape() as tape:
            rows = de_ops.dynamic_embedding_lookup([["a", ""], ["b", "a"]], config, "words")
            size, loss = context.get_table("words", config).size(), weight * rows
        tape.gradient(loss, weight)
        return rows, size

    rows, size = wrap(step)()
    assert rows.numpy().tolist() == [[[1, 2], [0, 0]], [[1, 2], [1, 2]]]
    assert size == 2
    assert rows_of(context.get_table("words", config)) == {b"a": [-1, 0], b"b": [0, 1]}


def test_a_name_may_be_first_used_when_a_function_is_traced_again():
    @tf.function
    def step(name):
        with tf.GradientTape() as tape:
            rows = de_ops.dynamic_embedding_lookup("a", make_config(), name)
        tape.gradient(rows, tape.watched_variables())

    for name in ("first", "second"):
        step(name)
        assert rows_of(context.get_table(name, make_config())) == {b"a": [0.5, 1.5]}


def test_skip_gradient_update_adds_and_trains_nothing():
    table = filled("words", make_config())
    before = state_of(table)
    train(
        table,
        lambda: de_ops.dynamic_embedding_lookup(
            ["k0", "new"], make_config(), "words", skip_gradient_update=True
        ),
    )
    assert state_of(table) == before


@pytest.mark.parametrize(
    ("keys", "values", "expected"),
    [
        (["a", ""], [[3, 4], [5, 6]], [[3, 4], [0, 0]]),
        ([["a"], [""]], [[3, 4], [5, 6]], [[3, 4], [0, 0]]),
        ([["a"], [""]], [[[3, 4]], [[5, 6]]], [[[3, 4]], [[0, 0]]]),
        (["a"], [3, 4], [3, 4]),
    ],
)
@pytest.mark.parametrize("known_rank", [True, False])
def test_update_returns_its_values_with_zeros_at_padding(keys, values, expected, known_rank):
    def update(keys, values):
        return de_ops.dynamic_embedding_update(keys, values, make_config(), "words")

    if not known_rank:
        update = tf.function(update, [tf.TensorSpec(None, tf.string), tf.TensorSpec(None)])
    assert update(keys, values).numpy().tolist() == expected
    assert rows_of(context.get_table("words", make_config())) == {b"a": [3, 4]}


@pytest.mark.parametrize("objective", ["softmax", "sigmoid"])
@pytest.mark.parametrize("unique", [True, False])
def test_losses_equal_a_dense_variables(objective, unique):
    config = make_config(builder.negative_sampler(unique, "LOG_UNIFORM"))
    table, _ = filled("one", config), filled("twin", config)
    dense, inputs = DenseModel(table, [*names(9), b"new"]), gaussian(3, 2)
    logits, labels, keys, mask, _ = cs_ops.compute_sampled_logits(
        POSITIVES, inputs, 6, config, "twin"
    )
    slots = carls.SampledLogits(logits, labels, keys, mask, tf.zeros_like(logits))
    slots = slots._replace(
        log_expected_counts=tf.cast(dense.scores(slots, inputs), tf.float32) - logits
    )
    with tf.GradientTape() as tape:
        if objective == "softmax":
            expected = (
                tf.reduce_sum(dense.softmax_losses(slots, inputs, config.candidate_sampler_config))
                / 2
            )
        else:
            expected = tf.reduce_sum(dense.sigmoid_losses(slots, inputs, 0, divide_labels=True)) / 2
    dense.apply(tape.gradient(expected, dense.rows))
    loss = getattr(cs_ops, f"sampled_{objective}_loss")
    assert_close(train(table, lambda: loss(POSITIVES, inputs, 6, config, "one")), expected)
    assert_close(table.lookup(dense.keys), dense.rows)


@eager_and_traced
def test_positives_are_added_before_sampling(wrap):
    config = make_config(builder.negative_sampler(True, "UNIFORM"))
    keys = wrap(
        lambda: cs_ops.compute_sampled_logits(["a", "b"], gaussian(2, 2), 2, config, "t")[2]
    )()
    assert keys.numpy().tolist() == [[b"a", b"b"], [b"b", b"a"]]


@eager_and_traced
@pytest.mark.parametrize("use_logits", [True, False])
def test_gradients_through_weights_train_the_rows(wrap, use_logits):
    config = make_config(builder.negative_sampler(False, "UNIFORM"))
    table, inputs, factors = filled("t", config), gaussian(3, 2), gaussian(3, 5, 2, seed=1)
    dense = DenseModel(table, [*names(9), b"new"])

    def step():
        with tf.GradientTape() as tape:
            logits, _, keys, _, weights = cs_ops.compute_sampled_logits(
                POSITIVES, inputs, 5, config, "t"
            )
            loss = tf.reduce_sum(weights * factors) + (tf.reduce_sum(logits) if use_logits else 0)
        tape.gradient(loss, table.trainable_variables)
        return keys, weights

    keys, weights = wrap(step)()
    with tf.GradientTape() as tape:
        rows = dense.lookup(keys)
        loss = (rows * (factors + use_logits * inputs[:, None]))[:2]
    assert_close(weights, rows)
    dense.apply(tape.gradient(loss, dense.rows))
    assert_close(table.lookup(dense.keys), dense.rows)


def test_configs_that_differ_in_their_sampler_name_one_table():
    training = make_config(builder.negative_sampler(True, "UNIFORM"))
    de_ops.dynamic_embedding_update(["long", "near"], [[9, 9], [1, 0]], training, "t")
    for sampler, best in [
        (None, b"long"),
        (builder.brute_force_topk_sampler("DOT_PRODUCT"), b"long"),
        (builder.brute_force_topk_sampler(sampler_pb2.COSINE), b"near"),
    ]:
        keys, _ = cs_ops.top_k([[1, 0]], 1, make_config(sampler), "t")
        assert keys.numpy().tolist() == [[best]]
    # The default sampler draws with replacement, so it fills every slot.
    for config, voids in [(training, 6), (make_config(), 0)]:
        keys = cs_ops.compute_sampled_logits(["long"], [[1, 0]], 8, config, "t")[2].numpy()
        assert (keys == b"").sum() >= voids
        assert ((keys == b"near").sum() > 1) == (voids == 0)


def test_any_other_difference_is_an_error_that_shows_it():
    context.add_to_collection("t", make_config())
    other = make_config()
    other.gradient_descent_config.learning_rate = 0.25
    with pytest.raises(ValueError, match=r'"t".*learning_rate: 0.25.*learning_rate: 0.5'):
        de_ops.dynamic_embedding_lookup(["a"], other, "t")


def test_unset_options_are_the_tables_defaults():
    config = parse("embedding_dimension: 3")
    table = context.get_table("t", config)
    assert table.config == carls.Table(3, seed=table.config.seed).config
    assert context.get_table("t", table.config) is context.get_table("t", config) is table
    assert context.get_table("seeded", make_config()).config.seed == 0


def test_the_collection_lists_names_in_order_and_can_be_cleared():
    filled("b", make_config())
    context.add_to_collection("a", parse("embedding_dimension: 3"))
    assert context.get_all_collection() == [
        ("b", make_config()),
        ("a", parse("embedding_dimension: 3")),
    ]
    context.clear_all_collection()
    assert context.get_all_collection() == []
    assert len(context.get_table("b", parse("embedding_dimension: 7"))) == 0


def test_the_builder_takes_enums_by_name_or_number():
    assert builder.negative_sampler(True, 2) == sampler_pb2.NegativeSamplerConfig(
        unique=True, sampler="LOG_UNIFORM"
    )
    assert builder.brute_force_topk_sampler("COSINE").similarity_type == 2


def foreign_bank():
    config = make_config()
    config.knowledge_bank_config.extension.type_url = (
        "type.googleapis.com/carls.LeveldbKnowledgeBankConfig"
    )
    return config


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: de_ops.dynamic_embedding_lookup(["a"], c, ""), ValueError, "var_name is ''"),
        (lambda c: de_ops.dynamic_embedding_lookup(["a"], "config", "t"), TypeError, "'config'"),
        (
            lambda c: de_ops.dynamic_embedding_lookup(["a"], c, "t", "no port"),
            ValueError,
            "no port",
        ),
        (
            lambda c: de_ops.dynamic_embedding_update([["a", "b"]], [[1, 2]], c, "t"),
            ValueError,
            "shape",
        ),
        (lambda c: cs_ops.top_k([[1, 2]], 0, c, "t"), ValueError, "k is 0"),
        (
            lambda c: cs_ops.sampled_softmax_loss(["a"], [[1, 2]], 0, c, "t"),
            ValueError,
            "num_samples is 0",
        ),
        (
            lambda c: cs_ops.sampled_sigmoid_loss(["a"], [[1]], 3, c, "t"),
            ValueError,
            "last dimension 1",
        ),
        (
            lambda c: cs_ops.compute_sampled_logits([["a", "b"]], [[1, 2]], 1, c, "t"),
            tf.errors.InvalidArgumentError,
            "2 distinct",
        ),
        (
            lambda c: context.get_table("u", foreign_bank()),
            ValueError,
            "LeveldbKnowledgeBankConfig",
        ),
        (
            lambda c: context.get_table(
                "u", parse("embedding_dimension: 1 gradient_descent_config { sgd {} }")
            ),
            ValueError,
            "learning_rate is 0",
        ),
        (
            lambda c: context.get_table("u", parse("embedding_dimension: 1 int64_padding_key: 0")),
            ValueError,
            "int64_padding_key",
        ),
        (lambda c: builder.negative_sampler(True, "ZIPF"), ValueError, "'ZIPF'"),
        (lambda c: builder.negative_sampler(True, 0), ValueError, "algorithm is 0"),
        (lambda c: builder.brute_force_topk_sampler(9), ValueError, "similarity_type is 9"),
        (lambda c: builder.build_candidate_sampler_config(100), ValueError, "sampler is 100"),
    ],
)
def test_bad_calls_change_nothing(call, error, message):
    table = filled("t", make_config())
    before = state_of(table)
    with pytest.raises(error, match=message):
        call(make_config())
    assert state_of(table) == before
    assert [name for name, _ in context.get_all_collection()] == ["t"]


def test_the_functions_are_also_exported_from_the_package():
    for module in (cs_ops, de_ops, context, builder):
        assert all(getattr(carls, name) is getattr(module, name) for name in module.__all__)
    np.testing.assert_array_equal(carls.dynamic_embedding_lookup("a", make_config(), "t"), [1, 2])
