"""The TensorFlow resource behind a table. What we use of TensorFlow's internals is here."""

import uuid
import weakref

import tensorflow as tf

from carls_ops._native import ops
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

_by_id: "weakref.WeakValueDictionary[str, TableResource]" = weakref.WeakValueDictionary()


class TableResource(tf.saved_model.experimental.TrackableResource):
    """Owns the handle. The rows are freed with the last tensor that holds it."""

    def __init__(self, config: DynamicEmbeddingConfig, name: str) -> None:
        super().__init__(device="CPU")
        self._config = config.SerializeToString()
        self._name = name
        self.resource_handle  # noqa: B018 - made now, and not by the first trace that asks.

    def _create_resource(self) -> tf.Tensor:
        # A SavedModel calls this too. Once loaded, its ops have our ids but another table, so an
        # id that may have been saved is no longer the current one.
        self.id = uuid.uuid4().hex
        _by_id[self.id] = self
        return ops.carls_table(config=self._config, table_name=self._name)


def gradient_handles(op: tf.Operation) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the `table` and `order` inputs for the gradient of `op`.

    When `op` is in an inner function or loop, its own input is a stand-in for the handle. Later
    reads would not wait for an op that takes only that, and a persistent tape cannot pass it on.
    """
    table_id = op.get_attr("table_id").decode()
    resource = _by_id.get(table_id)
    if resource is None or tf.executing_eagerly():
        return op.inputs[0], op.inputs[0]
    own = _capture(tf.compat.v1.get_default_graph(), resource.resource_handle)
    return own if table_id == resource.id else op.inputs[0], own


def _capture(graph: tf.Graph, handle: tf.Tensor) -> tf.Tensor:
    # A control-flow gradient graph would take a bare handle for a tensor of its forward graph, so
    # it gets a fresh one.
    if not hasattr(graph, "_forward_graph"):
        return handle
    with graph.outer_graph.as_default():
        outer = tf.identity(_capture(graph.outer_graph, handle))
    return graph.capture(outer)
