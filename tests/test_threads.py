"""Many callers at once, and the same bits at every thread count."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support import SAMPLERS, eager_and_traced, gaussian, plain_table, rows_of, run_python, train


def run_together(*tasks):
    with ThreadPoolExecutor(len(tasks)) as pool:
        for future in [pool.submit(task) for task in tasks]:
            future.result(timeout=300)


def test_threads_that_train_one_table_lose_no_gradient():
    table = plain_table(16, key_dtype="int64")
    shards = len(table.stats().get("shard_rows", [0]))
    keys = tf.range(3000, dtype=tf.int64)
    step = tf.function(lambda: train(table, lambda: table.lookup(keys)))

    def trainer():
        for _ in range(50):
            step()

    def reader():
        for _ in range(100):
            # A step is atomic, so all rows of a shard are equal at any time.
            assert len(np.unique(table.lookup(keys, training=False))) <= shards
            assert len(np.unique(table.top_k(tf.ones([16]), 50).scores)) <= shards

    run_together(*[trainer] * 6, reader, reader)
    assert (table.lookup(keys).numpy() == -300).all()
    assert (table.counts(keys).numpy() == 300).all()


def test_threads_train_search_and_remove_at_once():
    table = plain_table(24, key_dtype="int64")
    queries = gaussian(40, 24)

    def trainer(seed, sampler):
        random = np.random.default_rng(seed)
        for _ in range(15):
            keys = random.integers(20_000, size=(200, 2))
            loss = train(
                table,
                lambda keys=keys: table.sampled_softmax_loss(
                    keys, table.lookup(keys[:, 0]) + 0.1, 30, sampler=sampler
                ),
            )
            assert np.isfinite(loss)

    def searcher():
        for _ in range(15):
            keys, scores = (part.numpy() for part in table.top_k(queries, 20))
            assert (scores[:, :-1] >= scores[:, 1:]).all()
            assert all(len(set(own[own >= 0])) == (own >= 0).sum() for own in keys)

    def remover():
        random = np.random.default_rng(99)
        for _ in range(15):
            table.remove(random.integers(20_000, size=500))
            table.add(random.integers(20_000, size=500))

    samplers = [SAMPLERS["frequency-shared"], SAMPLERS["frequency-own"]]
    trainers = [lambda pair=pair: trainer(*pair) for pair in enumerate(samplers)]
    run_together(*trainers, searcher, searcher, remover)
    keys, values = table.to_tensors()
    assert len(set(keys.numpy())) == len(table)
    np.testing.assert_array_equal(table.lookup(keys), values)
    np.testing.assert_allclose(
        table.top_k(queries, 1).scores[:, 0], (queries @ values.numpy().T).max(1), atol=1e-6
    )


@pytest.mark.one_store
def test_results_are_the_same_bits_at_any_thread_count_whatever_is_read_between():
    code = """
        import hashlib, sys
        import tensorflow as tf
        threads = int(sys.argv[1])
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(threads)
        import numpy as np
        import carls_ops as carls
        from support import SAMPLERS, gaussian, train

        table = carls.Table(40, key_dtype="int64", seed=7)
        table.add(np.arange(120_000))
        adam = carls.optimizers.adam(clip_norm=0.1)
        bounded = carls.Table(
            40, key_dtype="int64", seed=8, optimizer=adam, min_count=2, max_size=1000)
        random, digest, queries = np.random.default_rng(0), hashlib.sha256(), gaussian(70, 40)
        for sampler in SAMPLERS.values():
            @tf.function
            def loss(keys):
                first, second, third = (table.lookup(keys[:, column]) for column in range(3))
                query = first + second * third
                logits = table.sampled_logits(keys[:, 0], query, 20, sampler=sampler).logits
                other = bounded.sampled_softmax_loss(keys, query, 60, sampler=sampler)
                return other + logits[:, 1] * 1e-4 + table.sampled_softmax_loss(
                    keys[:, 3:], query, 150, sampler=sampler, reduction="none")

            for _ in range(2):
                keys = tf.constant(random.zipf(1.2, (700, 5)) % 150_000)
                digest.update(train(table, lambda: loss(keys)).numpy())
                if threads > 1:
                    table.top_k(queries, 5), table.lookup(keys, False)
                    table.softmax_loss(keys[:70], queries), bounded.sample(queries, 3)
        results = [*table.to_tensors(), *table.top_k(queries, 50), *table.top_k(queries[:2], 50)]
        results += [*bounded.to_tensors(), *table.sample(queries, 9)]
        for result in [*results, table.softmax_loss(keys[:70], queries, reduction="none")]:
            digest.update(result.numpy())
        print(digest.hexdigest())
    """
    digests = {run_python(threads, code=code).stdout for threads in (1, 2, 7)}
    assert len(digests) == 1


@pytest.mark.parametrize("auto_apply", [True, False])
@eager_and_traced
def test_a_bad_gradient_spares_another_threads_finished_pass(wrap, auto_apply):
    table = plain_table(1, auto_apply=auto_apply)
    good_step = wrap(lambda: train(table, lambda: table.lookup(["good"])))
    with tf.GradientTape() as tape:
        loss = table.lookup(["bad"]) * np.nan + table.lookup(["beside it"])
    run_together(good_step)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        tape.gradient(loss, table.trainable_variables)
    if not auto_apply:
        table.apply_gradients()
    assert rows_of(table) == {b"good": [-1]}


@pytest.mark.one_store
def test_a_bad_graph_spares_the_graph_that_another_thread_ran_meanwhile():
    table = plain_table(1)
    good_step = tf.function(lambda: train(table, lambda: table.lookup(["good"])))
    good_step.get_concrete_function()

    def let_the_other_finish(rows):
        run_together(good_step)
        return rows * np.float32(np.nan)

    def bad_loss():
        rows = table.lookup(["bad"])
        return rows * tf.stop_gradient(tf.numpy_function(let_the_other_finish, [rows], tf.float32))

    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        tf.function(lambda: train(table, bad_loss))()
    assert rows_of(table) == {b"good": [-1]}


def in_a_loop(step):
    def run():
        for _ in tf.range(1):
            step()

    return tf.function(run)


@pytest.mark.parametrize("wrap", [tf.function, in_a_loop])
def test_a_bad_graph_discards_what_its_own_thread_accumulated_and_no_others(wrap):
    table = plain_table(1, auto_apply=False)
    key, factor = tf.Variable("theirs"), tf.Variable(1.0)
    step = wrap(lambda: train(table, lambda: table.lookup([key]) * factor))
    run_together(step)
    key.assign("ours")
    step()
    factor.assign(np.nan)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        step()
    table.apply_gradients()
    assert rows_of(table) == {b"theirs": [-1]}
