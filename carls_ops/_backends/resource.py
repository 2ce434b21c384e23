"""The TensorFlow resource behind a table."""

import uuid
import weakref
from collections.abc import MutableMapping
from typing import Any, ClassVar

import tensorflow as tf

from carls_lite._credentials import Place
from carls_ops._base import internals
from carls_ops._base.native import ops
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

CHECKPOINT_KEY = "table"


class _Identity:
    """Lets a gradient function find a table's handle from an attribute of an op."""

    by_id: ClassVar[MutableMapping[str, "_Identity"]] = weakref.WeakValueDictionary()
    id: str
    handle: tf.Tensor


class Handle(tf.saved_model.experimental.TrackableResource):
    """Owns a table's handle. A SavedModel makes it anew, and contacts no server to do so."""

    def __init__(
        self,
        config: DynamicEmbeddingConfig,
        name: str,
        place: Place,
        auto_apply: bool,
        device: str = "CPU",
        **shard: int,
    ) -> None:
        super().__init__(device=device)
        self._attributes = {
            "config": config.SerializeToString(),
            "table_name": name,
            "service_address": place.address,
            "timeout_ms": place.timeout_ms,
            "auto_apply": auto_apply,
            **shard,
        }
        self._directory, self._max_memory = place.disk()
        if self._directory and not tf.executing_eagerly():
            raise RuntimeError(f'Table "{name}" is on disk, so it cannot be made in a tf.Graph.')
        self._shared_name = f"carls_table_{uuid.uuid4().hex}"
        self._identity = _Identity()
        # Made now, and not by the first trace that asks.
        self._identity.handle = self.resource_handle

    @property
    def id(self) -> str:
        """For an op's attribute. Eagerly, TensorFlow would keep a kernel for each for ever."""
        return "" if tf.executing_eagerly() else self._identity.id

    def _create_resource(self) -> tf.Tensor:
        # A SavedModel calls this too. Once loaded, its ops have our ids but another table, so an
        # id that may have been saved is no longer the current one.
        self._identity.id = uuid.uuid4().hex
        _Identity.by_id[self._identity.id] = self._identity
        # Eagerly, the rows are freed with the last tensor that holds the handle.
        if tf.executing_eagerly():
            return ops.carls_new_table(
                **self._attributes, directory=self._directory, max_memory=self._max_memory
            )
        return ops.carls_table(**self._attributes, shared_name=self._shared_name)

    def _destroy_resource(self) -> None:
        if tf.inside_function():
            tf.raw_ops.DestroyResourceOp(resource=self._create_resource())


class _Checkpointed(tf.__internal__.tracking.Trackable):
    """Gives checkpoints the state of the table behind `resource_handle`."""

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {CHECKPOINT_KEY: ops.carls_snapshot(self.resource_handle)}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> tf.Operation | None:
        parts = tf.reshape(restored_tensors[CHECKPOINT_KEY], [-1])  # A scalar would be a path.
        return ops.carls_restore(self.resource_handle, parts, optimizer_state=True)

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        """Gives an asynchronous checkpoint the state as it is now."""
        object_map.setdefault(self, State()).tensors = self._serialize_to_tensors()


class LocalResource(Handle, _Checkpointed):
    """A SavedModel holds its rows too."""

    def for_saved_model(self) -> Any:
        return self


class RemoteResource(_Checkpointed, tf.__internal__.tracking.AutoTrackable):
    """Stands where a `LocalResource` does in a checkpoint. A SavedModel gets `handle` alone."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle

    @property
    def resource_handle(self) -> tf.Tensor:
        return self.handle.resource_handle

    def for_saved_model(self) -> Any:
        return self.handle


class State(tf.__internal__.tracking.Trackable):
    """What an asynchronous checkpoint writes in a table's place."""

    tensors: dict[str, tf.Tensor]

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return self.tensors


def gradient_handles(op: tf.Operation, table: int = 0) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the `table` and `order` inputs for the gradient of `op`.

    When `op` is in an inner function or loop, its own input is a stand-in for the handle. Later
    reads would not wait for an op that takes only that, and a persistent tape cannot pass it on.
    """
    given = op.inputs[table]
    if tf.executing_eagerly():
        return given, given
    many = op.type == "CarlsLookupFeatures"
    ids = op.get_attr("table_ids") if many else [op.get_attr("table_id")]
    table_id = tf.compat.as_str(ids[table])
    if (identity := _Identity.by_id.get(table_id)) is None:
        return given, given
    own = internals.capture_handle(tf.compat.v1.get_default_graph(), identity.handle)
    return own if table_id == identity.id else given, own
