"""Waiting for a cluster's steps."""

import time

import tensorflow as tf

from carls_lite import _checks


def join(coordinator: tf.distribute.coordinator.ClusterCoordinator) -> None:
    """As `coordinator.join()`, but raises `UnavailableError` whenever a `ps` task has died.

    TensorFlow's own `join` and `fetch` may wait for ever on a step that began after that.
    """
    _checks.instance("coordinator", coordinator, tf.distribute.coordinator.ClusterCoordinator)
    devices = [cpu.name for cpu in tf.config.list_logical_devices("CPU") if "/job:ps/" in cpu.name]
    while not coordinator.done():
        for device in devices:
            with tf.device(device):
                tf.raw_ops.Add(x=0.0, y=0.0).numpy()  # Raises if the task is gone.
        time.sleep(0.1)
