"""Saves and restores shards, each on its own task."""

from collections.abc import Sequence

import tensorflow as tf

from carls_ops._backends.sharded.shards import Shards, in_parallel
from carls_ops._base.native import ops


class Saving(Shards):
    @in_parallel
    def save(self, path: tf.Tensor) -> None:
        """The shards write new files, and then the index that names them replaces the old one."""
        paths = tf.unstack(ops.carls_plan_shards(self.handles[0], path), len(self.devices))
        with tf.control_dependencies(self._map(ops.carls_save, paths)):
            committed = ops.carls_commit_shards(self.handles[0], path, paths)
        with tf.control_dependencies([committed]):
            self.flush()  # A later restore waits for these.

    def snapshot(self) -> tf.Tensor:
        return joined(self._each(ops.carls_snapshot, most_bytes=self._most_bytes))

    def restore(self, source: tf.Tensor, optimizer_state: bool) -> None:
        size = tf.reduce_sum(tf.cast(tf.strings.length(source), tf.int64))
        with self._unless_too_large("The snapshot", size, "Use save, and restore from its path."):
            restore_all(self.handles, [source] * len(self.devices), optimizer_state)


@in_parallel
def restore_all(
    handles: Sequence[tf.Tensor], sources: Sequence[tf.Tensor], optimizer_state: bool
) -> None:
    """Restores all shards or none."""
    pairs = list(zip(handles, sources, strict=True))
    checks = [ops.carls_restore(*pair, optimizer_state, check_only=True) for pair in pairs]
    with tf.control_dependencies(checks):
        for pair in pairs:
            ops.carls_restore(*pair, optimizer_state)


def joined(snapshots: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns one snapshot, of a table with these shards."""
    sizes = [tf.reduce_sum(tf.cast(tf.strings.length(parts), tf.int64)) for parts in snapshots]
    return tf.concat([[ops.carls_shard_index(sizes)], *snapshots], 0)
