"""The ops of a table that is in one piece."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from carls_ops import _strategies
from carls_ops._native import ops
from carls_ops._resource import LocalResource, RemoteResource

_DIFFERENTIATED = ("lookup", "sampled_loss", "sampled_logits")
_ON_THE_WHOLE_STEP = ("apply_gradients", "gradient_norm")


class Single:
    """`single.add(keys)` is the op `CarlsAdd` on this table, and so for every op."""

    def __init__(
        self, resource: LocalResource | RemoteResource, workers: tf.distribute.Strategy | None
    ) -> None:
        self._resource = resource
        self._workers = workers

    def __getattr__(self, name: str) -> Callable[..., Any]:
        op = getattr(ops, f"carls_{name}")

        @tf.autograph.experimental.do_not_convert
        def call(*inputs: Any, **attributes: Any) -> Any:
            handle = self._resource.resource_handle
            _strategies.meet()
            if name in _DIFFERENTIATED:
                attributes["table_id"] = self._resource.id
            elif name in _ON_THE_WHOLE_STEP:
                _strategies.share_gradients(handle, self._workers)
            result = op(handle, *inputs, **attributes)
            _strategies.meet()
            return result

        return call
