"""How a table updates its rows. Each function returns a `GradientDescentConfig`.

A step changes only the rows that it touches. The defaults suit a loss that is a mean over the
batch. Every optimizer also takes:

- `clip_norm`: a step whose whole gradient has a larger norm is first scaled down to it.
- `weight_decay`: before its update, a row gets `w -= learning_rate * weight_decay * w`.
"""

from carls_lite import _checks
from carls_ops._base.native import kernels
from carls_ops.dynamic_embedding_config_pb2 import GradientDescentConfig

__all__ = ["adagrad", "adam", "ftrl", "rowwise_adagrad", "sgd"]


def sgd(
    learning_rate: float = 1.0, *, weight_decay: float = 0.0, clip_norm: float | None = None
) -> GradientDescentConfig:
    """`w -= learning_rate * g`.

    A mean loss divides each row's gradient by the batch size, so large batches need large rates.
    """
    return _checked("sgd", **locals())


def adagrad(
    learning_rate: float = 0.1,
    initial_accumulator: float = 1e-12,
    epsilon: float = 1e-9,
    *,
    weight_decay: float = 0.0,
    clip_norm: float | None = None,
) -> GradientDescentConfig:
    """`a += g * g; w -= learning_rate * g / (sqrt(a) + epsilon)`. This is a table's default."""
    return _checked("adagrad", **locals())


def rowwise_adagrad(
    learning_rate: float = 0.1,
    initial_accumulator: float = 1e-12,
    epsilon: float = 1e-9,
    *,
    weight_decay: float = 0.0,
    clip_norm: float | None = None,
) -> GradientDescentConfig:
    """Adagrad with one accumulator a row, `a += mean(g * g)`, which about halves the memory."""
    return _checked("rowwise_adagrad", **locals())


def adam(
    learning_rate: float = 0.01,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-9,
    *,
    weight_decay: float = 0.0,
    clip_norm: float | None = None,
) -> GradientDescentConfig:
    """Keras's Adam on the rows that a step touches. The table's step corrects its bias."""
    return _checked("adam", **locals())


def ftrl(
    learning_rate: float = 0.001,
    learning_rate_power: float = -0.5,
    initial_accumulator_value: float = 0.1,
    l1_regularization_strength: float = 0.0,
    l2_regularization_strength: float = 0.0,
    l2_shrinkage_regularization_strength: float = 0.0,
    beta: float = 0.0,
    *,
    weight_decay: float = 0.0,
    clip_norm: float | None = None,
) -> GradientDescentConfig:
    """Keras's FTRL on the rows that a step touches, with Keras's defaults. It suits wide models.

    A row's values follow from its slots, so its first step forgets most of its initial value, and
    `l1_regularization_strength` makes those of little use exactly zero.
    """
    return _checked("ftrl", **locals())


def _checked(
    rule: str, learning_rate: float, weight_decay: float, clip_norm: float | None, **options: float
) -> GradientDescentConfig:
    optimizer = GradientDescentConfig(
        learning_rate=_checks.number("learning_rate", learning_rate),
        weight_decay=_checks.number("weight_decay", weight_decay),
        clip_norm=None if clip_norm is None else _checks.number("clip_norm", clip_norm),
    )
    getattr(optimizer, rule).SetInParent()
    for name, value in options.items():
        field = "init_accumulator_value" if name == "initial_accumulator" else name  # As in CARLS.
        setattr(getattr(optimizer, rule), field, _checks.number(name, value))
    kernels.check_optimizer(optimizer.SerializeToString())
    return optimizer
