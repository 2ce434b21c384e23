"""Gets the weights of `fit` and `compile` to the loss layers, and refuses what cannot work."""

import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import keras

from carls_ops._base import internals
from carls_ops._keras import row_weights
from carls_ops._keras.losses import LossLayer, Ranking
from carls_ops._table import keras_saving
from carls_ops._training import steering
from carls_ops.callbacks import LearningRateSchedule


def _loss_layers(model: keras.Model) -> list[LossLayer]:
    return [layer for layer in internals.all_layers(model) if isinstance(layer, LossLayer)]


@internals.around("fit", "evaluate")
def _fit(proceed: Callable[..., Any], model: keras.Model, *arguments: Any, **keywords: Any) -> Any:
    if not row_weights.of(model):
        return proceed(model, *arguments, **keywords)
    bound = inspect.signature(proceed).bind(model, *arguments, **keywords)
    given = bound.arguments
    callbacks = given.get("callbacks")
    callbacks = keras.tree.flatten(getattr(callbacks, "callbacks", callbacks))
    _check_callbacks(callbacks)
    # Without targets, Keras drops the weights. So they stand in as targets, which nothing reads.
    if _loss_layers(model) and internals.compile_arguments(model).get("loss") is None:
        if given.get("y") is None and given.get("sample_weight") is not None:
            given["y"] = given["sample_weight"]
        held_out = given.get("validation_data")
        if isinstance(held_out, tuple | list) and len(held_out) == 3 and held_out[1] is None:
            given["validation_data"] = held_out[0], held_out[2], held_out[2]
        are_arrays = all(hasattr(part, "shape") for part in keras.tree.flatten(given.get("x")))
        if given.get("class_weight") and given.get("y") is None and are_arrays:
            raise ValueError(
                "class_weight is given, but there is no y to take the classes from. Give each "
                "example's weight as sample_weight."
            )
    scheduled = [own.table for own in callbacks if isinstance(own, LearningRateSchedule)]
    with steering.scheduling(scheduled):
        return proceed(*bound.args, **bound.kwargs)


def _check_callbacks(callbacks: Iterable[Any]) -> None:
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.ModelCheckpoint):
            keras_saving.check_checkpoint(callback)
        if any(kind.__name__ == "OrbaxCheckpoint" for kind in type(callback).__mro__):
            raise ValueError(
                "OrbaxCheckpoint needs weights of fixed shapes, but a table grows. Use "
                "carls.callbacks.ModelCheckpoint."
            )


@internals.around("loss")
def _compute_loss(
    proceed: Callable[..., Any],
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    y_pred: Any = None,
    sample_weight: Any = None,
    *rest: Any,
    **keywords: Any,
) -> Any:
    compiled = internals.compile_arguments(model)
    if sample_weight is not None or compiled.get("loss_weights") is not None:
        _weigh(model, compiled, y_pred, sample_weight)
    return proceed(model, x, y, y_pred, sample_weight, *rest, **keywords)


def _weigh(model: keras.Model, compiled: dict[str, Any], y_pred: Any, sample_weight: Any) -> None:
    outputs = keras.tree.flatten_with_path(y_pred)
    has_other_use = compiled.get("loss") is not None or compiled.get("weighted_metrics") is not None
    for layer in _loss_layers(model):
        for added in layer._added_losses():
            place = next((at for at, (_, own) in enumerate(outputs) if own is added.result), None)
            weights = _of_output(model, outputs, place, sample_weight)
            if weights is not None and added.has_weights:
                if not has_other_use:
                    raise ValueError(
                        f"The batch has weights, but layer {layer.name!r} gets a sample_weight of "
                        "its own, and nothing else would use them. Give one or the other."
                    )
                weights = None
            factor = compiled.get("loss_weights")
            if place is None:
                _check_all_used(layer, compiled)
            factor = None if place is None else _of_output(model, outputs, place, factor)
            layer._weigh(added, weights, 1.0 if factor is None else factor)


def _of_output(model: keras.Model, outputs: list[Any], place: int | None, given: Any) -> Any:
    """Returns an output's part of what is given for all, for each in turn, or by name."""
    if not keras.tree.is_nested(given):
        return given
    flat = keras.tree.flatten(given)
    if place is None:
        return flat[0] if len(flat) == 1 and not isinstance(given, dict) else None
    if isinstance(given, dict) and len(flat) == len(given):
        names = [*outputs[place][0][:1], *getattr(model, "output_names", [])[place : place + 1]]
        return next((given[name] for name in names if name in given), None)
    if len(flat) not in (1, len(outputs)):
        raise ValueError(f"The model has {len(outputs)} outputs, but got weights for {len(flat)}.")
    return flat[place % len(flat)]


def _check_all_used(layer: LossLayer, compiled: dict[str, Any]) -> None:
    losses, weights = (
        [part for part in keras.tree.flatten(compiled.get(name)) if part is not None]
        for name in ("loss", "loss_weights")
    )
    is_plain = all(isinstance(weight, numbers.Real) and weight == 1 for weight in weights)
    if len(weights) > len(losses) and not is_plain:
        raise ValueError(
            f"compile got loss_weights={compiled['loss_weights']}, but the result of layer "
            f"{layer.name!r} is no output of the model, so none of them is its own. Return that "
            f"result as it is, or pass {type(layer).__name__}(..., loss_weight=0.5)."
        )


@internals.around("metrics")
def _metrics(proceed: Callable[..., list[Any]], model: keras.Model) -> list[Any]:
    """Names the ranking metrics for the model that lists them. A layer may be in several."""
    metrics = proceed(model)
    layers = _loss_layers(model) if any(isinstance(own, Ranking) for own in metrics) else []
    for layer in layers:
        for metric in layer._recalls:
            rivals = [own for own in layers if metric.k in own._cutoffs(metric.measure)]
            # Layers of different inner models may have one name.
            namesakes = [other for other in rivals if other.name == layer.name]
            prefix = f"{layer.name}_" if len(rivals) > 1 else ""
            if len(namesakes) > 1:
                prefix += f"{namesakes.index(layer) + 1}_"
            metric.name = prefix + metric.plain_name
    return metrics


@internals.around("monitor")
def _choose_direction(proceed: Callable[..., None], callback: keras.callbacks.Callback) -> None:
    """Keras knows which way is better only for the metrics of `compile`."""
    metrics = getattr(callback.model, "metrics", ())
    names = {metric.name for metric in metrics if isinstance(metric, Ranking)}
    if callback.mode == "auto" and callback.monitor.removeprefix("val_") in names:
        callback.mode = "max"
    proceed(callback)
