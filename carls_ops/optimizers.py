"""How a table updates its rows. Each function returns a `GradientDescentConfig`.

A step changes only the rows that it touches. The defaults suit a loss that is a mean over the
batch.
"""

from typing import Any

from carls_ops import _checks
from carls_ops._native import kernels
from carls_ops.dynamic_embedding_config_pb2 import GradientDescentConfig

__all__ = ["adagrad", "sgd"]


def sgd(learning_rate: float = 1.0) -> GradientDescentConfig:
    """`w -= learning_rate * g`.

    A mean loss divides each row's gradient by the batch size, so large batches need large rates.
    """
    return _checked(learning_rate, sgd={})


def adagrad(
    learning_rate: float = 0.1, initial_accumulator: float = 1e-12, epsilon: float = 1e-9
) -> GradientDescentConfig:
    """`a += g * g; w -= learning_rate * g / (sqrt(a) + epsilon)`. This is a table's default."""
    fields = {
        "init_accumulator_value": _checks.number("initial_accumulator", initial_accumulator),
        "epsilon": _checks.number("epsilon", epsilon),
    }
    return _checked(learning_rate, adagrad=fields)


def _checked(learning_rate: float, **rule: Any) -> GradientDescentConfig:
    rate = _checks.number("learning_rate", learning_rate)
    optimizer = GradientDescentConfig(learning_rate=rate, **rule)
    kernels.check_optimizer(optimizer.SerializeToString())
    return optimizer
