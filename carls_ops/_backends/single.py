"""The backend of a table that is in one piece, in this process or on a server."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from carls_ops._arguments import bagging
from carls_ops._arguments.bagging import Bags
from carls_ops._arguments.conversions import Arguments
from carls_ops._backends.backend import Backend, Reading
from carls_ops._backends.resource import LocalResource, RemoteResource
from carls_ops._base import strategies
from carls_ops._base.native import ops

T = TypeVar("T")


class SingleBackend(Backend):
    def __init__(
        self,
        arguments: Arguments,
        resource: LocalResource | RemoteResource,
        workers: tf.distribute.Strategy | None,
    ) -> None:
        super().__init__(arguments)
        self._resources = [resource]
        self._workers = workers

    def _each(self, op: Callable[..., T], *inputs: Any, **attributes: Any) -> list[T]:
        return [self._run(op, *inputs, **attributes)]

    def _run(self, op: Callable[..., T], *inputs: Any, **attributes: Any) -> T:
        handle = self._resources[0].resource_handle
        strategies.meet()
        if op in (ops.carls_apply_gradients, ops.carls_gradient_norm):  # They need the whole step.
            strategies.share_gradients(handle, self._workers)
        result = op(handle, *inputs, **attributes)
        strategies.meet()
        return result


def pool_together(
    resources: Sequence[LocalResource | RemoteResource],
    trained: Sequence[bool],
    features: Sequence[Bags],
    tables: Sequence[int],
    reading: Reading,
    concatenate: bool = False,
) -> list[tf.Tensor]:
    """Reads features in one op. `tables` has each feature's place in `resources`."""
    return ops.carls_lookup_features(
        [resource.resource_handle for resource in resources],
        value_count=1 if concatenate else len(features),
        table_ids=[resource.id for resource in resources],
        concatenate=concatenate,
        train=trained,
        **bagging.op_arguments(features, tables),
        **reading.op_arguments,
    ).values
