"""Steps the tables of a Keras model when and as its optimizer steps the other weights."""

import collections
import contextlib
import contextvars
import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from carls_ops._backends.core import Core
from carls_ops._base import internals, keras_steps, strategies
from carls_ops._base.eager import setting
from carls_ops._base.native import ops
from carls_ops._training import tickets, verdicts

_UNLIKELY, _LIKELY, _OF_ALL, _OF_LATEST = range(4)
_numbers = itertools.count(1)
_scheduled: list[int] = []


@dataclasses.dataclass
class _Facts:
    """What we keep about an optimizer."""

    # The rate that it was made with, or the top of its schedule.
    full_rate: float | None = None
    number: int = dataclasses.field(default_factory=lambda: next(_numbers))


_known: "weakref.WeakKeyDictionary[keras.Optimizer, _Facts]" = weakref.WeakKeyDictionary()
_active: "contextvars.ContextVar[_Driver | None]" = contextvars.ContextVar("driver", default=None)
_outer_scale: contextvars.ContextVar[Any] = contextvars.ContextVar("scale", default=None)


class _Driver:
    """One call of an optimizer's `apply`, on the tables that its weights own."""

    def __init__(self, optimizer: keras.Optimizer, weights: Sequence[keras.Variable]) -> None:
        self.optimizer = optimizer
        self._known = _known.setdefault(optimizer, _Facts())
        owned = [(weight, owner) for weight in weights if (owner := verdicts.owner_of(weight))]
        self._owners = [owner for _, owner in owned]
        self.anchors = [weight for weight, owner in owned if owner.is_anchor]
        # Each table, with a weight that owns it.
        self._tables = {
            key: (table, weight)
            for weight, owner in owned
            for key, table in owner.tables.items()
            if table._auto_apply
        }
        self.tables = [table for table, _ in self._tables.values()]
        self._places = [at for at, weight in enumerate(weights) if verdicts.owner_of(weight)]
        self.has_stepped = False
        self.reference: tf.Tensor | None = None

    def claim(self, gradients: Sequence[Any]) -> None:
        """Tells the passes of this trace that their gradients are for an optimizer."""
        if (graph := internals.current_graph()) is None:
            return
        trace = tickets.trace_of(graph)
        for place, owner in zip(self._places, self._owners, strict=True):
            given = gradients[place]
            is_latest = id(given) in trace.returned and not strategies.is_replica()
            trace.claims.setdefault(owner.number, _OF_LATEST if is_latest else _OF_ALL)

    def arrive(self) -> None:
        """Notes that the optimizer came, and whether a callback sets each table's rate."""
        owners, tables = self._owners, self.tables

        def read() -> list[int]:
            for owner in owners:
                owner.is_unclaimed = False
            return [int(id(table) in _scheduled) for table in tables]

        self._scheduled = tickets.as_called(read, [0] * len(tables))

    def run(self, action: str, steering: tf.Tensor | None = None) -> list[Any]:
        """Runs CarlsSteer on each device. Returns its results, with the places of their tables."""
        by_device = collections.defaultdict(list)
        for place, table in enumerate(self.tables):
            for handle in table._own_backend.handles:
                by_device[handle.device].append((place, handle))
        scale = _outer_scale.get() or (lambda: self.optimizer.loss_scale_factor or 1.0)
        unscale = 1 / scale() if any(owner.may_be_scaled for owner in self._owners) else 1.0
        known = self._known.number, [owner.number for owner in self._owners], unscale
        results = []
        strategies.meet()
        for entries in by_device.values():
            places, handles = zip(*entries, strict=True)
            own = steering
            if steering is not None and places != tuple(range(len(self._tables))):
                own = tf.gather(steering, places)
            found = ops.carls_steer(handles, *known, [] if own is None else own, action)
            results.append((found, places))
        strategies.meet()
        return results

    def clip_and_step(self, clip: Callable[[list[Any]], Any], gradients: list[Any]) -> list[Any]:
        """Returns the other weights' gradients, clipped together with the tables'."""
        optimizer, count = self.optimizer, len(self._tables)
        scale = 1 / (optimizer.gradient_accumulation_steps or 1)
        scales = tf.fill([count], scale)
        if optimizer.clipnorm or optimizer.global_clipnorm:
            squares, places = (tf.concat(own, 0) for own in zip(*self.run("norm"), strict=True))
            squares = tf.math.unsorted_segment_sum(squares, places, count)
            norms = tf.cast(tf.sqrt(squares), tf.float32) * scale
            # A table's norm is clipped just as its gradient would be.
            clipped = clip([*gradients, *tf.unstack(norms[:, None], count)])
            scales *= tf.math.divide_no_nan(tf.concat(clipped[-count:], 0), norms)
            gradients = clipped[:-count]
        else:
            gradients = clip(gradients)
        rate = tf.cast(optimizer.learning_rate, tf.float32)
        share = tf.math.divide_no_nan(rate, tf.maximum(self.reference, rate))
        decays = [
            optimizer.weight_decay if internals.decays(optimizer, weight) else 0.0
            for _, weight in self._tables.values()
        ]
        factors = tf.where(self._scheduled > 0, 1.0, share)
        self.run("step", tf.stack([scales, factors, rate * tf.cast(decays, tf.float32)], 1))
        self.has_stepped = True
        return gradients

    def find_reference(self) -> None:
        """Finds the rate at which tables run at their own: the highest that the optimizer has had.

        The anchors keep it, so that a model that is loaded goes on where it was.
        """
        optimizer, known = self.optimizer, self._known
        if known.full_rate is None and (schedule := internals.schedule_of(optimizer)):
            with tf.init_scope():
                known.full_rate = _top_of(schedule, optimizer.iterations.dtype)
        rates = [tf.cast(optimizer.learning_rate, tf.float32), known.full_rate or 0.0]
        if self.anchors:
            kept = tf.reduce_max([anchor.value for anchor in self.anchors])
            rates.append(tf.where(tf.cast(optimizer.iterations, tf.bool), kept, 0.0))
        self.reference = tf.reduce_max(rates)

    def refuse_what_tables_lack(self) -> None:
        optimizer = self.optimizer
        for table in self.tables:
            if not table.trainable:
                continue
            if optimizer.use_ema:
                raise ValueError(
                    f'The optimizer has use_ema=True, but the rows of table "{table.name}" cannot '
                    "be averaged, and would not match the other weights. Leave it out, and let "
                    "the learning rate decay instead."
                )
            if optimizer.clipvalue and not table._config.gradient_descent_config.clip_norm:
                raise ValueError(
                    f"The optimizer has clipvalue={optimizer.clipvalue}, but the gradient of table "
                    f'"{table.name}" can only be clipped by its norm. Use clipnorm or '
                    "global_clipnorm, or give the table's optimizer a clip_norm."
                )


def _top_of(schedule: Callable[[tf.Tensor], Any], dtype: Any) -> float:
    """Returns the rate at which a schedule's warm-up ends, or its first if it has none."""
    rates: list[float] = []
    for step in sorted({0, *(round(1.25**power) for power in range(75))}):
        if math.isfinite(rate := float(schedule(tf.constant(step, dtype)))):
            if rates and rate <= rates[-1] > 0:
                return max(rates[-1], getattr(schedule, "warmup_target", None) or 0.0)
            rates.append(rate)
    return rates[0] if rates else 0.0


@contextlib.contextmanager
def scheduling(tables: Sequence[Core]) -> Iterator[None]:
    """Returns a block in which callbacks set these tables' rates, and no optimizer lowers them."""
    _scheduled.extend(map(id, tables))
    try:
        yield
    finally:
        for table in tables:
            _scheduled.remove(id(table))


def _is_built_on(optimizer: keras.Optimizer, owner: verdicts.Owner) -> bool:
    return optimizer.built and owner.number in map(id, internals.optimizers_variables(optimizer))


def claims(owners: Sequence[verdicts.Owner | None]) -> tf.Tensor:
    """Returns a `Claim` for each: see kernels/client/pass_end.h."""
    if not any(owners):
        return tf.convert_to_tensor([_UNLIKELY] * len(owners), tf.int64)
    graph, in_fit = internals.current_graph(), keras_steps.running.get() is not None
    traced = tickets.trace_of(graph).claims if graph else {}

    def claim_of(owner: verdicts.Owner) -> int:
        if owner.number in traced:
            return traced[owner.number]
        has_optimizer = in_fit or any(_is_built_on(own, owner) for own in list(_known))
        was_unclaimed, owner.is_unclaimed = owner.is_unclaimed, True
        return _LIKELY if has_optimizer and not was_unclaimed else _UNLIKELY

    def read() -> list[int]:
        found = {own.number: own for own in owners if own}
        numbered = {number: claim_of(owner) for number, owner in found.items()}
        return [numbered[own.number] if own else _UNLIKELY for own in owners]

    return tickets.as_called(read, [_UNLIKELY] * len(owners))


def send_unclaimed(rulings: Sequence[verdicts.Ruling]) -> None:
    """Applies the steps that wait for an optimizer where there is none, for other clients' sake."""
    owners = [ruling.owner for ruling in rulings if ruling.owner]

    def could_claim(optimizer: keras.Optimizer) -> bool:
        return not optimizer.built or any(_is_built_on(optimizer, owner) for owner in owners)

    def send() -> None:
        for ruling in rulings:
            ruling.table._own_backend.flush()

    if rulings:
        is_claimed = tickets.as_called(lambda: [int(any(map(could_claim, list(_known))))], [1])
        tf.cond(is_claimed[0] > 0, lambda: None, send)


def _driver_of(optimizer: keras.Optimizer, weights: Any) -> _Driver | None:
    if weights is None:
        weights = internals.optimizers_variables(optimizer) if optimizer.built else []
    if not any(map(verdicts.owner_of, weights)):
        return None
    driver = _Driver(optimizer, weights)
    return driver if driver.tables else None


@internals.around("new optimizer")
def _new_optimizer(
    proceed: Callable[..., None], optimizer: Any, learning_rate: Any, *rest: Any, **keywords: Any
) -> None:
    proceed(optimizer, learning_rate, *rest, **keywords)
    _known[optimizer] = _Facts(learning_rate if isinstance(learning_rate, float) else None)


@internals.around("apply")
def _apply(
    proceed: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    weights = None if trainable_variables is None else list(trainable_variables)
    if (driver := _driver_of(optimizer, weights)) is None:
        return proceed(optimizer, grads, weights)
    try:
        driver.refuse_what_tables_lack()
    except ValueError:
        driver.run("discard")
        raise
    driver.claim(grads)
    driver.arrive()
    driver.find_reference()
    if accumulates := optimizer.gradient_accumulation_steps:
        driver.run("gather")
    with setting(_active, driver):
        result = proceed(optimizer, grads, weights)
    if not (driver.has_stepped or accumulates):
        raise TypeError(
            f"{type(optimizer).__name__} does not clip its gradients as Keras's optimizers do, so "
            f'table "{driver.tables[0].name}" cannot step with it.'
        )
    for anchor in driver.anchors:
        anchor.assign(driver.reference)
    return result


@internals.around("clip")
def _clip(proceed: Callable[..., Any], optimizer: Any, grads: Any) -> Any:
    """Keras clips just before each update, and not on the batches that it only accumulates."""
    driver = _active.get()
    if driver is None or driver.optimizer is not optimizer:
        return proceed(optimizer, grads)
    return driver.clip_and_step(lambda given: proceed(optimizer, given), list(grads))


@internals.around("scaled apply")
def _scaled_apply(
    proceed: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    weights = None if trainable_variables is None else list(trainable_variables)
    if (driver := _driver_of(optimizer.inner_optimizer, weights)) is None:
        return proceed(optimizer, grads, weights)
    driver.claim(grads)
    strategies.meet()
    with setting(_outer_scale, lambda: optimizer.scale_loss(tf.constant(1.0))):
        result = proceed(optimizer, grads, weights)
    driver.run("discard")  # What is left belongs to a step that Keras has skipped.
    return result
