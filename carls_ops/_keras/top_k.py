"""The layer that searches."""

import inspect
from typing import Any

import keras
import tensorflow as tf
from typing_extensions import Unpack

from carls_lite import _checks
from carls_lite._filters import OF_KEYS, Filters, spelled_out
from carls_ops._arguments import conversions
from carls_ops._arguments.conversions import KeysLike, NumbersLike
from carls_ops._base.native import kernels
from carls_ops._keras import key_casts
from carls_ops._keras.base import TableLayer, register
from carls_ops._table.searches import similarity_name
from carls_ops._table.table import Table


@register
class TopK(TableLayer):
    """Returns `(keys, scores)`, the table's best `k` for each query. See `Table.top_k`.

    The filters are arguments of the call, and the other options those of the layer.

    >>> table = carls.Table(2)
    >>> table.assign(["east", "north"], [[1, 0], [0, 1]])
    >>> keys, scores = carls.layers.TopK(table, 1)(tf.constant([[0.1, 0.9]]))
    >>> keys.numpy().tolist()
    [[b'north']]
    """

    def __init__(
        self,
        table: Table,
        k: int,
        *,
        similarity: str | None = None,
        recall: float = 1.0,
        fallback: str | None = "popular",
        **kwargs: Any,
    ) -> None:
        super().__init__(table, **kwargs)
        self.k = _checks.integer("k", k, 1, kernels.MAX_COUNT)
        similarity_name(similarity)
        self.similarity = similarity
        self.recall = conversions.share("recall", _checks.number("recall", recall))
        self.fallback = fallback if _checks.is_popular(fallback) else None

    @spelled_out
    def call(
        self, inputs: NumbersLike, *by_position: KeysLike | None, **filters: Unpack[Filters]
    ) -> tuple[tf.Tensor, ...]:
        self._check_xla()
        given: Any = dict(zip(Filters.__annotations__, by_position, strict=False))
        options = self._config_of("similarity", "recall", "fallback")
        return tuple(self.table.top_k(inputs, self.k, **options, **given, **filters))

    def compute_mask(self, inputs: NumbersLike, previous_mask: Any = None) -> None:
        return None

    def compute_output_spec(self, inputs: keras.KerasTensor, *args: Any, **kwargs: Any) -> Any:
        self.table._args.check_rows("inputs", tf.TensorShape(inputs.shape))
        given = inspect.signature(self.call).bind(inputs, *args, **kwargs).arguments
        for name in OF_KEYS:
            key_casts.mark(given.get(name), self.table.padding_key)
        shape = (*inputs.shape[:-1], self.k)
        return keras.KerasTensor(shape, self.table.key_dtype), keras.KerasTensor(shape, "float32")

    def get_config(self) -> dict[str, Any]:
        own = self._config_of("k", "similarity", "recall")
        return super().get_config() | own | {"fallback": self.fallback or False}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> TableLayer:
        # Earlier releases wrote None wherever nobody had asked for a fallback.
        fallback = config.get("fallback")
        fallback = None if fallback is False else fallback or "popular"
        return super().from_config(config | {"fallback": fallback})
