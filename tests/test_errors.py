"""Bad input gets an error that names it, and leaves the table as it was."""

import numpy as np
import psutil
import pytest
import tensorflow as tf
from support import gaussian, run_python, state_of, table_of, unsharded

import carls_ops as carls
from carls_ops import initializers, optimizers, samplers
from carls_ops._base.native import ops

Invalid, Exhausted = tf.errors.InvalidArgumentError, tf.errors.ResourceExhaustedError
X = gaussian(2, 3)
TWO = ["k0", "new"]
LONG = ["new", "x" * 65537]
SEARCH = carls.build_candidate_sampler_config(carls.brute_force_topk_sampler("COSINE"))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: carls.Table(0), ValueError, "dim is 0"),
        (lambda: carls.Table(16385), ValueError, "dim is 16385.*16384"),
        (lambda: carls.Table(2.0), TypeError, "dim is 2.0"),
        (lambda: carls.Table(True), TypeError, "dim is True"),
        (lambda: carls.Table(2, name=""), ValueError, "name is ''"),
        (lambda: carls.Table(2, name=3), TypeError, "name is 3"),
        (lambda: carls.Table(2, key_dtype="int32"), ValueError, "key_dtype is 'int32'.*'int64'"),
        (lambda: carls.Table(2, padding_key=0), TypeError, "padding_key is 0"),
        (lambda: carls.Table(2, padding_key=LONG[1]), ValueError, "padding_key is 65537"),
        (lambda: carls.Table(2, key_dtype="int64", padding_key=""), TypeError, "padding_key is ''"),
        (lambda: carls.Table(2, seed=2**63), ValueError, "seed is 9223372036854775808"),
        (lambda: carls.Table(2, optimizer="adagrad"), TypeError, "optimizer is 'adagrad'"),
        (lambda: carls.Table(2, initializer=optimizers.sgd()), TypeError, "initializer is"),
        (
            lambda: carls.Table(2, initializer=initializers.constant([1])),
            ValueError,
            "1 values.*dim is 2",
        ),
        (lambda: carls.Table.from_proto({}), TypeError, "de_config is {}"),
        (lambda: carls.Table.from_proto(carls.DynamicEmbeddingConfig()), ValueError, "dim is 0"),
        (lambda: initializers.constant([]), ValueError, "0 values"),
        (lambda: initializers.constant([np.nan]), ValueError, "is nan"),
        (lambda: initializers.constant(1.0), TypeError, "values is 1.0"),
        (lambda: initializers.uniform(2, 1), ValueError, "high is 1.*low, 2"),
        (lambda: initializers.normal(0, -1), ValueError, "stddev is -1"),
        (lambda: initializers.normal(0, 1e38), ValueError, r"stddev is 1e\+38"),
        (lambda: optimizers.sgd(0), ValueError, "learning_rate is 0"),
        (lambda: optimizers.sgd("0.1"), TypeError, "learning_rate is '0.1'"),
        (lambda: optimizers.adagrad(-1), ValueError, "learning_rate is -1"),
        (lambda: optimizers.adagrad(np.inf), ValueError, "learning_rate is inf"),
        (
            lambda: optimizers.adagrad(initial_accumulator=-1),
            ValueError,
            "initial_accumulator is -1",
        ),
        (lambda: optimizers.adagrad(epsilon=np.nan), ValueError, "epsilon is nan"),
        (lambda: samplers.frequency(5), ValueError, "power is 5"),
        (lambda: samplers.uniform(shared="no"), TypeError, "shared is 'no'"),
    ],
)
def test_bad_options(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.lookup([1]), TypeError, 'keys has dtype int32.*"movies" has string'),
        (lambda t: t.lookup(["a", 1]), TypeError, r"keys is \['a', 1\]"),
        (lambda t: t.lookup(None), TypeError, "keys is None"),
        (lambda t: t.lookup(["a"], training="yes"), TypeError, "training is 'yes'"),
        (lambda t: t.add(LONG), Invalid, "keys holds a key of 65537 bytes.*65536"),
        (lambda t: t.assign(LONG, X), Invalid, "65537"),
        (
            lambda t: t.assign(TWO, X[:, :2]),
            ValueError,
            'values has last dimension 2.*"movies" has dim 3',
        ),
        (lambda t: t.assign(TWO, X[:1]), ValueError, r"values has shape \(1, 3\)"),
        (
            lambda t: t.assign(TWO, [[1, 2, 3], [1, np.inf, 3]]),
            Invalid,
            "values holds inf in row 1",
        ),
        (lambda t: t.assign(TWO, np.full((2, 3), 1e300)), Invalid, "values holds inf"),
        (lambda t: t.assign(TWO, [["a"] * 3] * 2), TypeError, "values has dtype string"),
        (lambda t: t.assign(TWO, [[1, 2, 3], [1]]), TypeError, "values is"),
        (lambda t: t.sampled_softmax_loss(TWO, X, 0), ValueError, "num_samples is 0"),
        (
            lambda t: t.sampled_softmax_loss(TWO, X, 2**20 + 1),
            ValueError,
            "num_samples is 1048577.*1048576",
        ),
        (lambda t: t.sampled_softmax_loss(TWO, X, 2.5), TypeError, "num_samples is 2.5"),
        (
            lambda t: t.sampled_softmax_loss([TWO, TWO], X, 1),
            Invalid,
            "2 distinct positives.*num_samples is 1",
        ),
        (lambda t: t.sampled_logits([TWO, TWO], X, 1), Invalid, "2 distinct positives"),
        (
            lambda t: t.sampled_softmax_loss(["a"] * 3, X, 4),
            ValueError,
            r"positive_keys has shape \(3,\)",
        ),
        (
            lambda t: t.sampled_softmax_loss([["a"], [], []], X, 4),
            ValueError,
            "positive_keys has shape",
        ),
        (
            lambda t: t.sampled_softmax_loss(LONG, X, 4),
            Invalid,
            "positive_keys holds a key of 65537",
        ),
        (lambda t: t.sampled_softmax_loss(TWO, 1.0, 4), ValueError, "inputs is a scalar"),
        (
            lambda t: t.sampled_softmax_loss(TWO, X, 4, reduction="max"),
            ValueError,
            "reduction is 'max'",
        ),
        (
            lambda t: t.sampled_softmax_loss(TWO, X, 4, sampler="uniform"),
            TypeError,
            "sampler is 'uniform'",
        ),
        (lambda t: t.sampled_softmax_loss(TWO, X, 4, sampler=SEARCH), ValueError, "BruteForceTopk"),
        (lambda t: t.sampled_sigmoid_loss(TWO, X, 4, offset=np.nan), Invalid, "offset is nan"),
        (
            lambda t: t.sampled_sigmoid_loss(TWO, X, 4, offset=[1, 2]),
            ValueError,
            "offset has shape",
        ),
        (lambda t: t.softmax_loss(TWO, X[:, :2]), ValueError, "inputs has last dimension 2"),
        (lambda t: t.top_k(X, 0), ValueError, "k is 0"),
        (lambda t: t.top_k(X, tf.constant(-3)), ValueError, "k is -3"),
        (lambda t: t.top_k(X, tf.constant([1])), ValueError, "k has shape"),
        (lambda t: t.top_k(X, 2**20 + 1), ValueError, "k is 1048577"),
        (lambda t: t.top_k(X, 1, similarity="l2"), ValueError, "similarity is 'l2'"),
        (lambda t: t.top_k([[1, 1, 1], [1, np.nan, 1]], 1), Invalid, "inputs holds nan in row 1"),
        (lambda t: t.top_k(X, 1, exclude=[["a"]] * 3), ValueError, "exclude has shape"),
        (lambda t: t.top_k(X, 1, exclude=[[1], [2]]), TypeError, "exclude has dtype"),
        (lambda t: t.top_k(X, 1, allow=[TWO]), ValueError, "allow has shape"),
        (lambda t: t.top_k(tf.ones([2**20, 3]), 2**20), Exhausted, "k = 1048576 needs"),
        (
            lambda t: t.sampled_logits(tf.fill([2**20], "a"), tf.ones([2**20, 3]), 2**20),
            Exhausted,
            "needs|a batch may have",
        ),
        (
            lambda t: t.sampled_softmax_loss(tf.fill([2**20], "a"), tf.ones([2**20, 3]), 2**20),
            Exhausted,
            "slots",
        ),
        (lambda t: tf.function(lambda: len(t))(), TypeError, "table.size"),
    ],
)
def test_bad_calls(call, error, message):
    table, twin = table_of(gaussian(4, 3), name="movies"), table_of(gaussian(4, 3))
    with pytest.raises(error, match=message):
        call(table)
    assert state_of(table) == state_of(twin)
    np.testing.assert_array_equal(*(own.sampled_logits(TWO, X, 30).keys for own in (table, twin)))


@pytest.mark.parametrize("keys", [["1"], [1.0], [True], [2**64], [2**70], [-(2**63) - 1]])
def test_an_int64_table_takes_only_integers_that_fit(keys):
    with pytest.raises(TypeError, match="keys"):
        carls.Table(2, key_dtype="int64").lookup(keys)


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        (lambda t, k, x: t.assign(k, x), (TWO, X[:1]), r"values has shape \[1,3\]"),
        (lambda t, k, x: t.assign(k, x), (TWO, X[:, :2]), r"values has shape \[2,2\].*must be 3"),
        (
            lambda t, k, x: t.sampled_softmax_loss(k, x, 3),
            (["a"] * 3, X),
            r"positive_keys has shape \[3\]",
        ),
        (lambda t, k, x: t.sampled_logits(k, x, 3), (TWO, 1.0), r"inputs has shape \[\]"),
        (lambda t, x, k: t.top_k(x, k), (X, 0), "k is 0"),
        (lambda t, x, k: t.top_k(x, k), (X, [1, 2]), r"k has shape \[2\]"),
        (lambda t, x, k: t.top_k(x, 1, allow=k), (X, [TWO]), r"allow has shape \[1,2\]"),
        (lambda t, x, k: t.top_k(x, 1, exclude=k), (X, [[TWO]]), "exclude has shape"),
    ],
)
def test_shapes_that_python_cannot_know_are_checked_when_they_run(call, arguments, message):
    table = table_of(gaussian(4, 3))
    before = state_of(table)
    tensors = [tf.constant(argument) for argument in arguments]
    specs = [tf.TensorSpec(None, tensor.dtype) for tensor in tensors]
    with pytest.raises(Invalid, match=message):
        tf.function(lambda a, b: call(table, a, b), input_signature=specs)(*tensors)
    assert state_of(table) == before


def test_rows_too_big_for_memory_are_refused_whole():
    table = carls.Table(16384, key_dtype="int64")
    # Each shard's share must be too much as well.
    keys = np.arange(8 * (psutil.virtual_memory().total + psutil.swap_memory().total) // 2**16)
    with pytest.raises(Exhausted, match="needs"):
        table.lookup(keys)
    with pytest.raises(Exhausted, match="memory"):
        table.add(keys)
    assert len(table) == 0


@pytest.mark.one_store
def test_a_failed_allocation_is_an_error_and_loses_nothing():
    code = """
        import resource
        import numpy as np, pytest, tensorflow as tf
        from support import SAMPLERS, gaussian, state_of, table_of
        table = table_of(gaussian(100, 256), np.arange(100), key_dtype="int64")
        keys, before = tf.range(500_000, dtype=tf.int64), state_of(table)
        table.lookup(keys[:5000])
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**28, resource.RLIM_INFINITY))
        with pytest.raises(tf.errors.ResourceExhaustedError):
            table.add(keys)
        with pytest.raises(tf.errors.ResourceExhaustedError):
            own = SAMPLERS["uniform-own"]
            table.sampled_softmax_loss(keys[:20], gaussian(20, 256), 2**20, sampler=own)
        assert state_of(table) == before
    """
    run_python(code=code)


@unsharded("it uses the one handle")
def test_raw_ops_check_what_the_wrappers_would():
    table = table_of(gaussian(4, 3))
    handle, before = table._resource.resource_handle, state_of(table)
    attributes = {"objective": "softmax", "reduction": "mean", "train": True, "table_id": ""}
    draw = handle, 0.0, TWO, [], X, 3, 0.0, 1.0, [], table._sampler, "dot"
    memo = ops.carls_sampled_loss(*draw, **attributes).memo
    exact_memo = ops.carls_trained_softmax_loss(*draw[:5], 1.0, [], "sum", "dot", True, "").memo

    def backward(memo=memo, inputs=X, op=ops.carls_sampled_loss_gradient, upstream=(1.0, 1.0)):
        op(handle, handle, memo, inputs, *upstream, thread=[], ticket=[], train=True)

    for call in [
        lambda: ops.carls_table(config=b"\xff", table_name="t"),
        lambda: ops.carls_table(config=b"", table_name="t"),
        lambda: ops.carls_stats(tf.Variable(1).handle),
        lambda: ops.carls_add(handle, tf.constant([1], tf.int64)),
        lambda: ops.carls_to_tensors(handle, key_type=tf.int64, dim=3),
        lambda: ops.carls_softmax_loss(
            handle, TWO, [0, 5, 2], X, 1, reduction="sum", similarity="dot"
        ),
        lambda: ops.carls_lookup_gradient(handle, handle, memo, X, 1.0, [], []),
        lambda: ops.carls_end_pass([handle], [[4]], [[9, 0, 0]], [0], 1.0, True, "whole"),
        lambda: ops.carls_end_pass([handle], [[4]], [1], [0], 1.0, True, "whole"),
        lambda: ops.carls_steer([handle], 1, [1], 1.0, [1.0], "step"),
        lambda: ops.carls_sampled_loss(*draw, **attributes, hardest=-1),
        lambda: backward(memo=exact_memo, inputs=X[:1]),
        lambda: backward(memo=exact_memo[:-128]),
        lambda: backward(memo=memo[:0]),
        lambda: backward(memo=memo[:200]),
        lambda: backward(memo=np.full(4096, 255, np.uint8)),
        lambda: backward(inputs=X[:1]),
        lambda: backward(upstream=([1.0, 1.0], 1.0)),
        lambda: backward(op=ops.carls_sampled_logits_gradient, upstream=(X, 1.0, [])),
    ]:
        with pytest.raises(Invalid):
            call()
    assert state_of(table) == before


@pytest.mark.unsharded  # Shards restore inside a tf.function, whose errors are TensorFlow's.
def test_an_eager_error_begins_with_our_sentence():
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        carls.Table(2).restore(carls.Table(3).snapshot())
    assert "function_node" not in str(raised.value)
    assert str(raised.value).startswith("What was saved")
