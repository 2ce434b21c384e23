"""A sharded table in checkpoints and SavedModels."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from carls_ops._backends.resource import CHECKPOINT_KEY, LocalResource, RemoteResource, State
from carls_ops._backends.sharded.losses import Losses
from carls_ops._backends.sharded.search import Searches
from carls_ops._backends.sharded.shards import in_parallel
from carls_ops._base import internals
from carls_ops._base.native import ops


class ShardedBackend(Losses, Searches):
    """The backend of a sharded table. Each shard is saved and restored on its own task."""

    @in_parallel
    def save(self, path: tf.Tensor) -> None:
        """The shards write new files, and then the index that names them replaces the old one."""
        paths = tf.unstack(ops.carls_plan_shards(self.handles[0], path), len(self.devices))
        with tf.control_dependencies(self._map(ops.carls_save, paths)):
            committed = ops.carls_commit_shards(self.handles[0], path, paths)
        with tf.control_dependencies([committed]):
            self.flush()  # A later restore waits for these.

    def snapshot(self) -> tf.Tensor:
        return _joined(self.on_each(ops.carls_snapshot, most_bytes=self._most_bytes))

    def restore(self, source: tf.Tensor, optimizer_state: bool) -> None:
        size = tf.reduce_sum(tf.cast(tf.strings.length(source), tf.int64))
        with self._unless_too_large("The snapshot", size, "Use save, and restore from its path."):
            _restore_all(self.handles, [source] * len(self.devices), optimizer_state)


@in_parallel
def _restore_all(
    handles: Sequence[tf.Tensor], sources: Sequence[tf.Tensor], optimizer_state: bool
) -> None:
    """Restores all shards or none."""
    pairs = list(zip(handles, sources, strict=True))
    checks = [ops.carls_restore(*pair, optimizer_state, check_only=True) for pair in pairs]
    with tf.control_dependencies(checks):
        for pair in pairs:
            ops.carls_restore(*pair, optimizer_state)


def _joined(snapshots: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns one snapshot, of a table with these shards."""
    sizes = [tf.reduce_sum(tf.cast(tf.strings.length(parts), tf.int64)) for parts in snapshots]
    return tf.concat([[ops.carls_shard_index(sizes)], *snapshots], 0)


class ShardedResource(tf.__internal__.tracking.Trackable):
    """Stands where a `LocalResource` does in a checkpoint, and can restore one."""

    def __init__(self, backend: ShardedBackend) -> None:
        self.backend = backend

    def for_saved_model(self) -> Any:
        """A SavedModel holds the shards as tables of their own, and loads them in one process."""
        holder = tf.__internal__.tracking.AutoTrackable()
        holder.shards = list(self.backend.resources)
        return holder

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        object_map.setdefault(self, State()).tensors = {CHECKPOINT_KEY: self.backend.snapshot()}


def _key(table: str, shard: int | str) -> str:
    return f"{table}/.ATTRIBUTES/shard_{shard}"


@in_parallel
def _save(trackables: Mapping[str, ShardedResource], file_prefix: tf.Tensor) -> list[tf.Tensor]:
    """Each shard writes a file of its own. Returns their prefixes."""
    prefixes: list[tf.Tensor] = []
    for name, resource in trackables.items():
        shards = resource.backend
        for index, (handle, device) in enumerate(zip(shards.handles, shards.devices, strict=True)):
            with tf.device(device):
                tensors = {_key(name, index): ops.carls_snapshot(handle)}
                if index == 0:
                    tensors[_key(name, "count")] = tf.constant(len(shards.devices))
                prefix = file_prefix + f"-{len(prefixes)}"
                written = tf.raw_ops.SaveV2(
                    prefix=prefix,
                    tensor_names=list(tensors),
                    shape_and_slices=[""] * len(tensors),
                    tensors=list(tensors.values()),
                )
                with tf.control_dependencies([written]):
                    prefixes.append(tf.identity(prefix))
    return prefixes


def _load(prefix: tf.Tensor, key: str, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=[key], shape_and_slices=[""], dtypes=[dtype]
    )[0]


def _saved_keys(prefix: tf.Tensor, name: str) -> list[str]:
    if name.endswith(f"/.ATTRIBUTES/{CHECKPOINT_KEY}"):
        return [name]  # For an unsharded table, TensorFlow passes the key of its one tensor.
    with tf.init_scope():
        return [_key(name, index) for index in range(_load(prefix, _key(name, "count"), tf.int32))]


@in_parallel
def _restore(trackables: Mapping[str, Any], merged_prefix: tf.Tensor) -> None:
    for name, resource in trackables.items():
        keys = _saved_keys(merged_prefix, name)
        if not isinstance(resource, ShardedResource):
            snapshot = _joined([_load(merged_prefix, key, tf.string) for key in keys])
            resource._restore_from_tensors({CHECKPOINT_KEY: snapshot})
            continue
        handles, sources = resource.backend.handles, []
        for index, device in enumerate(resource.backend.devices):
            with tf.device(device):
                sources.append(_source(merged_prefix, keys, handles, index))
        _restore_all(handles, sources, True)


def _source(prefix: tf.Tensor, keys: list[str], handles: list[tf.Tensor], index: int) -> tf.Tensor:
    """Returns a snapshot with just the rows of one shard. It reads one saved shard at a time."""
    pieces: list[tf.Tensor] = []
    for saved, key in enumerate(keys):
        if len(keys) == len(handles):
            pieces.append(
                _load(prefix, key, tf.string) if saved == index else tf.constant([], tf.string)
            )
            continue
        with tf.control_dependencies(pieces[-1:]):
            pieces.append(ops.carls_select(handles[index], _load(prefix, key, tf.string)))
    return _joined(pieces)


def _is_ours(trackable: Any) -> bool:
    """Only sharded tables are saved this way, but any table can restore what was.

    TensorFlow asks both questions through this one predicate, so we look at who is asking. If that
    changes, a restore onto an unsharded table raises.
    """
    if isinstance(trackable, LocalResource | RemoteResource):
        return internals.is_restore_asking()
    return isinstance(trackable, ShardedResource)


# Checkpoints hold these two names.
internals.register_checkpoint_saver("carls_ops", "shards", _is_ours, _save, _restore)
