"""Reports what a user gives to Keras that cannot reach a table, and names the remedy."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from carls_ops._keras_calls import first_time, running, warn_once
from carls_ops._table import Table

_CLIPPING = ("clipnorm", "global_clipnorm", "clipvalue")
_RATE_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)


def check_weights_copy(layer: Any, tables: Sequence[Table]) -> None:
    """Call it when Keras lists the layer's weights."""
    missed = f'the rows of table "{tables[0].name}", or of any other'
    for call in running("on_epoch_end", "on_train_end"):
        if isinstance(callback := call["self"], keras.callbacks.EarlyStopping):
            trains = layer.trainable and any(table.trainable for table in tables)
            if trains and not getattr(callback, "_restores_tables", False):
                warn_once(
                    callback,
                    "rows",
                    f"Keras's EarlyStopping(restore_best_weights=True) does not restore {missed}. "
                    "Use carls.callbacks.EarlyStopping, which takes the same arguments.",
                )
            return
    for call in running("set_weights"):
        warn_once(
            call["self"],
            "set_weights",
            f"set_weights does not set {missed}. To copy a model with its rows, use save_weights "
            "and load_weights, or copy.deepcopy; for one table, table.restore(other.snapshot()).",
        )


def check_state_tree(table: Table) -> None:
    """Call it when Keras lists the layer's variables."""
    for call in running("get_state_tree", "set_state_tree"):
        warn_once(
            call["self"],
            "state_tree",
            "A state tree, which is what OrbaxCheckpoint saves, does not hold the rows of table "
            f'"{table.name}", or of any other. Use carls.callbacks.ModelCheckpoint, '
            "model.save or tf.train.Checkpoint.",
        )


def check_xla(layer: Any) -> None:
    """Keras keeps XLA from the layers that exist at `compile`, but knows of no later one."""
    for call in running("train_step", "test_step", "predict_step"):
        if call["self"].jit_compile and not tf.executing_eagerly():
            raise ValueError(
                f"The model has jit_compile=True, but XLA cannot compile layer {layer.name!r}, "
                "which Keras did not know of when it chose. Make the layer in the model's "
                "__init__, or pass jit_compile=False to compile."
            )


def check_optimizer(tables: Sequence[Table], constraint_type: type) -> None:
    """Call it from the constraint of a layer's weight, which the optimizer's `apply` calls."""
    for call in running("apply")[:1]:
        optimizer, weights = call["self"], call["trainable_variables"]
        for table in tables:
            if not table.trainable or not first_time(optimizer, id(table)):
                continue
            only_tables = all(isinstance(weight.constraint, constraint_type) for weight in weights)
            for option, remedy in _missed_options(optimizer, table, only_tables).items():
                warn_once(
                    optimizer,
                    option,
                    f'Keras\'s {option} does not reach table "{table.name}", which has its own '
                    f"optimizer, or any other table. {remedy}",
                )


def _missed_options(optimizer: Any, table: Table, only_tables: bool) -> dict[str, str]:
    """Returns a remedy for each option that was set for Keras and has no match in the table."""
    own = table._config.gradient_descent_config
    missed = {}
    if optimizer.use_ema:
        missed["use_ema=True"] = (
            "The rows are not averaged, by SwapEMAWeights either. Leave it out, or lower the "
            "table's rate towards the end with carls.callbacks.LearningRateSchedule."
        )
    if (steps := optimizer.gradient_accumulation_steps) and table.auto_apply:
        missed[f"gradient_accumulation_steps={steps}"] = (
            "The table steps on every batch. Make it with auto_apply=False, and call "
            f"table.apply_gradients(1 / {steps}) after every {steps} batches."
        )
    for name in _CLIPPING:
        if (bound := getattr(optimizer, name)) and not own.HasField("clip_norm"):
            missed[f"{name}={bound}"] = "Give the table's optimizer a clip_norm."
    decay = optimizer.weight_decay
    if decay and not own.weight_decay and _was_chosen(optimizer, "weight_decay", decay):
        missed[f"weight_decay={decay}"] = "Give the table's optimizer a weight_decay."
    # Beside dense weights, a rate is plainly meant for those.
    if only_tables and (source := _chosen_rate(optimizer, own.learning_rate)):
        missed[source] = (
            "The model has no other weights, so it has no effect. Make the table with "
            "optimizer=carls.optimizers.adagrad(rate), or use carls.callbacks.LearningRateSchedule."
        )
    return missed


def _chosen_rate(optimizer: Any, table_rate: float) -> str | None:
    """Returns what sets the optimizer's learning rate, unless it is the default or the table's."""
    for call in running("fit"):
        for callback in getattr(call.get("callbacks"), "callbacks", ()):
            if isinstance(callback, _RATE_CALLBACKS):
                return type(callback).__name__
    with tf.init_scope():
        if not isinstance(optimizer.learning_rate, keras.Variable):
            return "schedule for learning_rate"
        rate = float(optimizer.learning_rate.numpy())
    is_matched = math.isclose(rate, table_rate, rel_tol=1e-6)
    is_missed = not is_matched and _was_chosen(optimizer, "learning_rate", rate)
    return f"learning_rate={rate:g}" if is_missed else None


def _was_chosen(optimizer: Any, name: str, value: float) -> bool:
    parameter = inspect.signature(type(optimizer).__init__).parameters.get(name)
    default = parameter and parameter.default
    return not (isinstance(default, float) and math.isclose(value, default, rel_tol=1e-6))


def check_loss(layer: Any, has_weights: bool, training: bool | None) -> None:
    """Call it from a loss layer. A model with a step or a loss of its own is left to itself."""
    if training is None and running("test_step"):
        warn_once(
            layer,
            "training",
            f"In evaluate, layer {layer.name!r} got training=None, so it samples as in training "
            "and measures no recall. Give the model's call an argument `training=None`.",
        )
    for call in running("train_step", "test_step")[:1]:
        model = call["self"]
        if type(model).compute_loss is keras.Model.compute_loss:
            compiled = model._compile_config.config
            _check_loss_weights(layer, model, compiled)
            if keras.utils.unpack_x_y_sample_weight(call["data"])[2] is not None:
                is_used = compiled["loss"] is not None or compiled["weighted_metrics"] is not None
                _report_sample_weights(layer, model, has_weights, is_used)


def check_dropped_weights(layer: Any, has_weights: bool) -> None:
    """Call it when Keras lists the layer's metrics. Without `y`, no step gets `sample_weight`."""
    for call in running("fit", "evaluate")[:1]:
        if call.get("y") is None and call.get("sample_weight") is not None:
            _report_sample_weights(layer, call["self"], has_weights, has_other_use=False)


def _check_loss_weights(layer: Any, model: keras.Model, compiled: dict[str, Any]) -> None:
    losses, weights = (
        [part for part in keras.tree.flatten(compiled[name]) if part is not None]
        for name in ("loss", "loss_weights")
    )
    if len(weights) <= len(losses) or all(weight == 1 for weight in weights):
        return
    message = (
        f"compile got loss_weights={compiled['loss_weights']}, but Keras does not apply them to "
        f"the loss of layer {layer.name!r}. Pass its weight to the layer: "
        f"{type(layer).__name__}(..., loss_weight=0.5)."
    )
    if not losses:
        raise ValueError(message)
    warn_once(model, "loss_weights", message)


def _report_sample_weights(
    layer: Any, model: keras.Model, has_weights: bool, has_other_use: bool
) -> None:
    if has_weights and has_other_use:
        return
    message = (
        "The batch has weights, from sample_weight, class_weight or the dataset, but Keras does "
        f"not pass them to layer {layer.name!r}. Make them an input of the model instead: weight "
        '= keras.Input([], name="weight"), then layer(inputs, positive_keys, sample_weight=weight).'
    )
    if not (has_weights or has_other_use):
        raise ValueError(message)
    warn_once(model, "sample_weight", message)
