"""Trains a table, here and on a server, from a workspace that depends on carls-ops."""

import tensorflow as tf

import carls_ops as carls


def check_training(table: carls.Table) -> None:
    keys = ["a", "b", "c", "d"]
    queries = tf.eye(len(keys))
    for _ in range(50):
        with tf.GradientTape() as tape:
            loss = table.sampled_softmax_loss(keys, queries, 3)
        tape.gradient(loss, table.trainable_variables)
    found = [key.decode() for key in table.top_k(queries, 1).keys.numpy()[:, 0]]
    assert found == keys, found


if __name__ == "__main__":
    # The environment may hold another build, which must not stand in for Bazel's.
    assert ".runfiles/" in carls.__file__, carls.__file__
    check_training(carls.Table(4, seed=1))
    with carls.Server() as server:
        check_training(carls.Table(4, seed=1, name="remote", service_address=server.address))
