"""The ranking metrics of the loss layers."""

from typing import Any

import keras
import tensorflow as tf


class Ranking(keras.metrics.Mean):
    """The weighted mean of one of `ranks.MEASURES` over an example's best `k` keys.

    It is computed at inference alone, and elsewhere reports nothing in place of a zero.
    """

    def __init__(self, measure: str, k: int) -> None:
        self.measure, self.k = measure, k
        self.plain_name = f"{measure}_at_{k}"
        super().__init__(name=self.plain_name, dtype="float32")
        # Whether the step that is being traced updates it.
        self.traced = False

    def result(self) -> Any:
        measured = bool(self.count.value != 0) if tf.executing_eagerly() else self.traced
        return super().result() if measured else {}
