"""Tells a table whose backward pass a gradient is, so that one thread's NaN spares the others."""

import itertools
import threading

import tensorflow as tf

from carls_ops import _resource, _strategies

_own = threading.local()
_numbers = itertools.count(1)


def _number() -> tf.Tensor:
    if not hasattr(_own, "number"):
        _own.number = next(_numbers)
    return tf.constant(_own.number, tf.int64)


def of_eager_pass() -> list[tf.Tensor]:
    """Returns the `thread` input of a gradient op. Replicas make one pass together."""
    return [] if _strategies.is_replica() else [_number()]


def of_pass(op: tf.Operation) -> list[tf.Tensor]:
    """Returns the `thread` input for the gradient of `op`."""
    if tf.executing_eagerly():
        return of_eager_pass()
    graph = tf.compat.v1.get_default_graph()
    # Only gradients that accumulate need it: else a forward pass applies all that are finished.
    if not _resource.accumulates(op) or _strategies.is_replica():
        return []
    # An op of another graph is being differentiated for a caller that is yet to come.
    if getattr(op, "graph", graph) is not graph or not graph.building_function:
        return []
    # Loops and branches cannot ask for a value at each call.
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    with tf.init_scope():
        unknown = tf.constant(0, tf.int64)
    spec = tf.TensorSpec([], tf.int64)
    return [graph.capture_call_time_value(_number, spec, __name__, unknown)]
