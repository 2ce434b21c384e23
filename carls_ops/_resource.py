"""The TensorFlow resource behind a table."""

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
        self.id = uuid.uuid4().hex
        _by_id[self.id] = self
        self.resource_handle  # noqa: B018 - made now, and not by the first trace that asks.

    def _create_resource(self) -> tf.Tensor:
        return ops.carls_table(config=self._config, table_name=self._name)


def ordering_handle(op: tf.Operation) -> tf.Tensor:
    """Returns the handle that reads after a backward pass through `op` will use.

    TensorFlow orders the ops that take the same handle tensor. When `op` is in an inner function
    or loop, its gradient op gets the handle as another tensor, so it takes this one as well.
    """
    resource = _by_id.get(op.get_attr("table_id").decode())
    if resource is None or tf.executing_eagerly():
        return op.inputs[0]
    return _capture(tf.compat.v1.get_default_graph(), resource.resource_handle)


def _capture(graph: tf.Graph, handle: tf.Tensor) -> tf.Tensor:
    # The one use of FuncGraph's unstable `capture` and `outer_graph`. A control-flow gradient graph
    # would take a bare handle for a tensor of its forward graph, so hand it a fresh one.
    if not getattr(graph, "is_control_flow_graph", False):
        return handle
    with graph.outer_graph.as_default():
        outer = tf.identity(_capture(graph.outer_graph, handle))
    return graph.capture(outer)
