"""What a table does under each of `tf.distribute`'s strategies."""

import time
from collections.abc import Callable

import tensorflow as tf

from carls_lite import _checks
from carls_ops._base import internals
from carls_ops._base.native import ops


def shard_devices() -> list[str]:
    """Returns the devices of the shards of a table that is made now, or none."""
    strategy = tf.distribute.get_strategy()
    if not isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return []
    tasks = internals.ps_task_count(strategy)
    return [f"/job:ps/replica:0/task:{task}/device:CPU:0" for task in range(tasks)]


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


def multi_worker() -> tf.distribute.Strategy | None:
    """Returns the current strategy, if its replicas are in several processes."""
    strategy = tf.distribute.get_strategy()
    return strategy if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) else None


def is_replica() -> bool:
    return internals.replica_graph() is not None


def meet(action: Callable[[tf.distribute.Strategy], None] = lambda _: None) -> None:
    """Lets this process's replicas all get here, and then runs `action` once.

    Replicas take turns, each until it meets the others. Without a meeting around each op, one
    would end its backward pass first, and the next one's lookup would apply that half of a step.
    Inside control flow or an inner function they cannot meet, and this does nothing.
    """
    graph = internals.replica_graph()
    if graph is None or graph is not tf.compat.v1.get_default_graph():
        return
    context = tf.distribute.get_replica_context()
    if context is not None and context.num_replicas_in_sync > 1:
        context.merge_call(action)


def share_gradients(handle: tf.Tensor, strategy: tf.distribute.Strategy | None = None) -> None:
    """Gives each worker the others' waiting gradients. The server takes the step once.

    Outside `strategy.run`, it needs the `strategy`.
    """

    def exchange(strategy: tf.distribute.Strategy) -> None:
        with tf.device("/CPU:0"):
            taken = ops.carls_take_own(handle)
            # A worker's replicas have one table, so the first speaks for them all.
            unsent = iter([taken])
            parts = strategy.experimental_distribute_values_from_function(
                lambda _: next(unsent, taken[:0])
            )
            ops.carls_queue_joint(handle, strategy.gather(parts, 0))

    if multi_worker() and not tf.distribute.in_cross_replica_context():
        meet(exchange)
    elif strategy is not None:
        with strategy.scope():
            exchange(strategy)
