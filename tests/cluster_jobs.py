"""Programs that `test_clusters.py` runs, each in a process of its own.

TensorFlow lets a process join one cluster, or choose its devices, only at its start.
"""

import faulthandler
import json
import multiprocessing
import os
import sys
import threading
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from servers import LocalCluster, serve_task, tables_on
from support import (
    SAMPLERS,
    assert_close,
    gaussian,
    names,
    plain_table,
    rows_of,
    table_of,
    train,
)

import carls_ops as carls

KEYS = names(40)
TAKE_ALL = carls.samplers.uniform(unique=True)


class ForkedCluster(LocalCluster):
    """Its tasks need not import TensorFlow again. Make it before this process has run an op."""

    def start(self, job, index):
        def run():
            os.environ["TF_CONFIG"] = self.tf_config(job, index)
            threading.Thread(target=serve_task, daemon=True).start()
            multiprocessing.parent_process().join()

        self.tasks[job, index] = multiprocessing.get_context("fork").Process(target=run)
        self.tasks[job, index].start()

    def kill(self, job, index):
        self.tasks[job, index].kill()
        self.tasks.pop((job, index)).join()


def whole_state(table):
    keys = tf.constant(sorted(rows_of(table)))
    return [
        part.numpy().tolist()
        for part in (keys, table.lookup(keys), table.counts(keys), table.slot("accumulator", keys))
    ]


def parameter_servers(directory):
    cluster = ForkedCluster(ps=2, workers=2)
    strategy = cluster.strategy()
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        counter, table = plain_table(1), table_of(gaussian(40, 4))
    assert [handle.device.split("/device")[0] for handle in table._backend.handles] == [
        f"/job:ps/replica:0/task:{task}" for task in (0, 1)
    ]
    shard_rows = table.stats()["shard_rows"]
    assert sum(shard_rows) == 40 > max(shard_rows)

    @tf.function
    def step():
        def on_replica():
            with tf.GradientTape() as tape:
                query = table.lookup(KEYS[:8])
                losses = [
                    table.sampled_softmax_loss(
                        KEYS[8:16], query, 6, sampler=SAMPLERS[name], similarity="cosine"
                    )
                    for name in ("frequency-shared", "uniform-own-unique")
                ]
                loss = sum(losses) - tf.reduce_sum(counter.lookup(KEYS))
            tape.gradient(loss, [table.trainable_variables, counter.trainable_variables])
            return losses[0]

        return strategy.run(on_replica)

    def run(steps, after_scheduling=lambda: None):
        losses = [coordinator.schedule(step) for _ in range(steps)]
        after_scheduling()
        carls.join(coordinator)
        return [loss.fetch() for loss in losses]

    losses = run(60)
    assert np.mean(losses[-20:]) < np.mean(losses[:20])
    assert_close(counter.lookup(KEYS), np.full([40, 1], 60), 0)

    before = whole_state(table)
    with table.frozen(), counter.frozen():
        run(4)
    coordinator.schedule(tf.function(lambda: strategy.run(explain, (table,))))
    carls.join(coordinator)
    assert repr(whole_state(table)) == repr(before)

    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        tf.function(
            lambda: train(
                counter, lambda: counter.lookup(KEYS) * tf.one_hot(3, 40, np.nan, 1.0)[:, None]
            )
        )()
    assert_close(counter.lookup(KEYS), np.full([40, 1], 60), 0)

    # A step that the lost worker had under way is run again, so it may count twice.
    assert np.all(np.isfinite(run(100, lambda: cluster.kill("worker", 1))))
    assert np.all(np.isin(counter.lookup(KEYS), [160, 161]))

    tf.train.Checkpoint(table=table).write(f"{directory}/checkpoint")
    table.save(f"{directory}/table.carls")
    Path(directory, "state.txt").write_text(repr(whole_state(table)))
    cluster.kill("ps", 1)
    with pytest.raises(tf.errors.UnavailableError, match="job:ps"):
        run(3)


def resumed_on_three_shards(directory):
    cluster = ForkedCluster(ps=3, workers=1)
    strategy = cluster.strategy()
    with strategy.scope():
        tables = carls.Table(4), carls.Table(4)
    tf.train.Checkpoint(table=tables[0]).read(f"{directory}/checkpoint").assert_consumed()
    tables[1].restore(f"{directory}/table.carls")
    for table in tables:
        assert repr(whole_state(table)) == Path(directory, "state.txt").read_text()
        assert min(table.stats()["shard_rows"]) > 0
    step, coordinator = int(table.step), tf.distribute.coordinator.ClusterCoordinator(strategy)
    coordinator.schedule(tf.function(lambda: train(table, lambda: table.lookup(KEYS))))
    carls.join(coordinator)
    assert table.step == step + 1

    # As if these few bytes were the 2 GiB that TensorFlow can send.
    with mock.patch.object(table._backend, "_most_bytes", 100):
        for call in (table.snapshot, table.to_tensors):
            with pytest.raises(tf.errors.ResourceExhaustedError, match="Use save"):
                call()
        with pytest.raises(tf.errors.InvalidArgumentError, match="Use save"):
            table.restore(tables[0].snapshot())
        with pytest.raises(tf.errors.InvalidArgumentError, match="Assign in batches"):
            table.assign(KEYS, gaussian(40, 4))
        tf.train.Checkpoint(table=table).write(f"{directory}/large")

    # Now and then, TensorFlow never ends a step that needs a lost ps. Nor does this step end.
    os.mkfifo(pipe := f"{directory}/pipe")
    coordinator.schedule(tf.function(lambda: tf.io.read_file(pipe)))
    cluster.kill("ps", 2)
    with pytest.raises(tf.errors.UnavailableError, match="job:ps/replica:0/task:2"):
        carls.join(coordinator)


def tied_loss(table, history, labels):
    """Takes every row as a negative, so that no draw depends on how the batch is divided."""
    query = tf.reduce_sum(table.lookup(history), 1)
    return table.sampled_softmax_loss(labels, query, 64, sampler=TAKE_ALL, reduction="none")


def batches(keys=KEYS):
    random = np.random.default_rng(0)
    history, labels = (tf.gather(keys, random.integers(40, size=size)) for size in ([24, 3], [24]))
    return tf.data.Dataset.from_tensor_slices((history, labels)).batch(8)


def explain(table):
    with tf.GradientTape() as tape:
        tape.watch(query := tf.ones([4]))
        score = query * table.lookup(KEYS)
    return tape.gradient(score, query)


def check_custom_loops(strategy, **place):
    def step(table, history, labels, loss_of):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(loss_of(table, history, labels), global_batch_size=8)
        tape.gradient(loss, table.trainable_variables)

    expected = table_of(gaussian(40, 4), optimizer=carls.optimizers.adagrad(0.1, 1e-3))
    for batch in batches():
        step(expected, *batch, tied_loss)

    for name, wrap, loss_of in [
        ("traced", tf.function, tied_loss),
        ("eager", lambda function: function, tied_loss),
        ("inner", tf.function, tf.function(tied_loss)),
        ("by hand", tf.function, tf.function(tied_loss)),
    ]:
        with strategy.scope():
            table = table_of(
                gaussian(40, 4),
                optimizer=carls.optimizers.adagrad(0.1, 1e-3),
                name=name,
                auto_apply=name != "by hand",
                **place,
            )
        # Waits until every worker has assigned.
        strategy.reduce("sum", strategy.run(lambda: tf.constant(1.0)), None)
        run = wrap(lambda batch: strategy.run(step, (table, *batch, loss_of)))  # noqa: B023
        for batch in strategy.experimental_distribute_dataset(batches()):
            run(batch)
            if not table.auto_apply:
                table.apply_gradients()
        with table.frozen():
            run(batch)
        wrap(lambda: strategy.run(explain, (table,)))()  # noqa: B023
        if not table.auto_apply:
            table.apply_gradients()
        assert_close(table.lookup(KEYS), expected.lookup(KEYS), 1e-4)
        assert table.step == 3
        assert np.array_equal(table.counts(KEYS), expected.counts(KEYS))


class TakesStrings(keras.Model):
    """As docs/clusters.md has it."""

    def _maybe_symbolic_build(self, iterator=None, data_batch=None):
        if iterator is not None:
            first = next(next(iter(iterator))[2])
            data_batch = self.distribute_strategy.experimental_local_results(first)[0]
        super()._maybe_symbolic_build(data_batch=data_batch)


def mirrored():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    check_custom_loops(strategy)

    def fit(strategy, key_dtype, **optimizer):
        keys = tf.range(40, dtype=tf.int64) if key_dtype == "int64" else KEYS
        with strategy.scope():
            rule = carls.optimizers.adagrad(0.1, 1e-3)
            table = table_of(gaussian(40, 4), keys, key_dtype=key_dtype, optimizer=rule)
            history, label = keras.Input([3], dtype=key_dtype), keras.Input([], dtype=key_dtype)
            rows = carls.layers.DynamicEmbedding(table, combiner="mean")(history)
            query = keras.layers.Dense(4, kernel_initializer="identity")(rows)
            loss = carls.layers.SampledSoftmax(table, 64, sampler=TAKE_ALL, recall_at=[5])
            model = (TakesStrings if key_dtype == "string" else keras.Model)(
                [history, label], loss(query, label)
            )
            model.compile(keras.optimizers.SGD(0.1, **optimizer))
        data = batches(keys).map(lambda *features: (features,))
        model.fit(data, verbose=0, shuffle=False)
        assert table.step == 3
        return table.lookup(keys), model.evaluate(data, verbose=0, return_dict=True)["recall_at_5"]

    expected = fit(tf.distribute.get_strategy(), "int64")
    for key_dtype, options in [("string", {}), ("int64", {"loss_scale_factor": 128.0})]:
        for found, wanted in zip(fit(strategy, key_dtype, **options), expected, strict=True):
            assert_close(found, wanted, 1e-4)


def multi_worker(address, workers, index):
    task = {"type": "worker", "index": int(index)}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers.split(",")}, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope(), pytest.raises(ValueError, match="needs a server"):
        carls.Table(4)
    check_custom_loops(strategy, service_address=address)
    strategy.reduce("sum", strategy.run(lambda: tf.constant(1.0)), None)


def beside_another_device():
    """XLA's CPU device stands in for a GPU: it has kernels for stock ops, and none for ours."""

    for store in ("local", "sharded"):
        with tables_on(store), tf.device("/device:XLA_CPU:0"):
            table = table_of(gaussian(40, 4))

        def step(weights, table=table):
            with tf.device("/device:XLA_CPU:0"):
                with tf.GradientTape() as tape:
                    tape.watch(weights)
                    query = table.lookup(KEYS[:4]) @ weights
                    loss = table.sampled_softmax_loss(KEYS[4:8], query, 6)
                gradients = tape.gradient(loss, [weights, *table.trainable_variables])
                return gradients[0], table.top_k(query, 2).keys

        assert "XLA_CPU" in step(tf.eye(4))[0].device
        tf.function(step)(tf.eye(4))
        assert table.step == 2


if __name__ == "__main__":
    faulthandler.dump_traceback_later(400, exit=True)  # Shows where a job is stuck.
    globals()[sys.argv[1]](*sys.argv[2:])
    print("done", flush=True)
    os._exit(0)  # A coordinator that has lost tasks would wait for them.
