"""The layer that searches."""

from typing import Any

import keras
import tensorflow as tf

from carls_ops import _checks
from carls_ops._arguments import SIMILARITIES, KeysLike, NumbersLike
from carls_ops._layers import key_casts, unreached
from carls_ops._layers.base import TableLayer, register
from carls_ops._native import kernels
from carls_ops._table import Table


@register
class TopK(TableLayer):
    """Returns `(keys, scores)`, the table's best `k` for each query. See `Table.top_k`.

    >>> table = carls.Table(2)
    >>> table.assign(["east", "north"], [[1, 0], [0, 1]])
    >>> keys, scores = carls.layers.TopK(table, 1)(tf.constant([[0.1, 0.9]]))
    >>> keys.numpy().tolist()
    [[b'north']]
    """

    def __init__(self, table: Table, k: int, *, similarity: str = "dot", **kwargs: Any) -> None:
        super().__init__(table, **kwargs)
        self.k = _checks.integer("k", k, 1, kernels.MAX_COUNT)
        self.similarity = _checks.choice("similarity", similarity, SIMILARITIES)

    def call(
        self, inputs: NumbersLike, exclude: KeysLike | None = None, allow: KeysLike | None = None
    ) -> tuple[tf.Tensor, ...]:
        unreached.check_xla(self)
        key_casts.check_data(self, "exclude", exclude)
        key_casts.check_data(self, "allow", allow)
        return tuple(
            self.table.top_k(
                inputs, self.k, similarity=self.similarity, exclude=exclude, allow=allow
            )
        )

    def compute_mask(self, inputs: NumbersLike, previous_mask: Any = None) -> None:
        return None

    def compute_output_spec(
        self,
        inputs: keras.KerasTensor,
        exclude: keras.KerasTensor | None = None,
        allow: keras.KerasTensor | None = None,
    ) -> Any:
        self.table._args.check_rows("inputs", tf.TensorShape(inputs.shape))
        key_casts.check_inputs(self, "exclude", exclude)
        key_casts.check_inputs(self, "allow", allow)
        shape = (*inputs.shape[:-1], self.k)
        return keras.KerasTensor(shape, self.table.key_dtype), keras.KerasTensor(shape, "float32")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "k": self.k, "similarity": self.similarity}
