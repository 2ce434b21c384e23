"""Waits for a coordinator's steps in a way that always notices a lost `ps` task."""

import time

import tensorflow as tf


def join(coordinator: tf.distribute.coordinator.ClusterCoordinator) -> None:
    """As `coordinator.join()`, which may wait for ever on a step that began after a `ps` died."""
    devices = [cpu.name for cpu in tf.config.list_logical_devices("CPU") if "/job:ps/" in cpu.name]
    while not coordinator.done():
        for device in devices:
            with tf.device(device):
                tf.timestamp().numpy()  # Raises UnavailableError if the task is gone.
        time.sleep(0.1)
