"""Ends each backward pass: the staged gradients that were asked for train, and the rest go."""

import collections
import contextlib
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from carls_ops._base import internals, strategies
from carls_ops._base.native import kernels, ops
from carls_ops._training import steering, tickets, verdicts
from carls_ops._training.tickets import Note, Record, Scaling
from carls_ops._training.verdicts import Ruling, Verdict

# A smaller factor on all of `model.losses` is a weight.
_LEAST_SCALE = 64.0
_COSINE = {None: -1, "dot": 0, "cosine": 1}


class _Pass:
    def __init__(self, notes: Sequence[Note], sources: Any) -> None:
        self.graph = internals.current_graph()
        self.asked = verdicts.asked_variables(sources) if notes or _has_loaded_ops else {}
        self.rulings = verdicts.rule(notes, self.asked, self.graph)
        self.by_ticket = collections.defaultdict(list)
        for ruling in self.rulings:
            self.by_ticket[id(ruling.note.ticket)].append(ruling)
        self._notes = list(notes)
        # As `tf.recompute_grad` does, a pass may make forward calls of its own.
        self.recomputed = Record(self.graph)
        self._first_op = len(tf.compat.v1.get_default_graph().get_operations()) if self.graph else 0

    def final_rulings(self) -> list[Ruling]:
        if not self.recomputed.notes:
            return self.rulings
        return verdicts.rule(self.recomputed.notes + self._notes, self.asked, self.graph)

    def after_its_ops(self) -> contextlib.AbstractContextManager[None]:
        if self.graph is None:
            return contextlib.nullcontext()
        made = tf.compat.v1.get_default_graph().get_operations()
        return tf.control_dependencies(
            [op for op in made[self._first_op :] if op.op_def and op.op_def.is_stateful]
        )


class _Thread(threading.local):
    def __init__(self) -> None:
        # The outermost decides. `None` stands for the tracing of a function's gradient.
        self.passes: list[_Pass | None] = []
        # The latest result of `scale_loss`, and what gives its factor.
        self.latest_scaled: tuple[Any, Callable[[], tf.Tensor]] | None = None


_thread = _Thread()
_has_loaded_ops = False


@contextlib.contextmanager
def _running(backward: _Pass | None) -> Iterator[None]:
    _thread.passes.append(backward)
    if backward:
        tickets.opened(backward.recomputed)
    try:
        yield
    finally:
        _thread.passes.pop()
        tickets.closed(backward.recomputed if backward else None)


def asks_only_for_tensors() -> bool:
    backward = _thread.passes[0] if _thread.passes else None
    return backward is not None and not backward.asked


def ticket_for_gradient(op: tf.Operation) -> list[tf.Tensor]:
    """Returns the `ticket` of a gradient op that may train, or nothing if it is sure not to."""
    global _has_loaded_ops
    if not tf.executing_eagerly() and hasattr(op, "graph"):
        _has_loaded_ops = _has_loaded_ops or not tickets.was_traced_here(op.graph)
    if not op.get_attr("tickets"):
        return [] if tf.executing_eagerly() else [tf.constant([0], tf.int64)]
    ticket = op.inputs[-1]
    backward = _thread.passes[0] if _thread.passes else None
    rulings = backward.by_ticket.get(id(ticket), ()) if backward else ()
    for ruling in rulings:
        # Where this cannot tell, CarlsEndPass raises.
        if ruling.verdict == Verdict.REFUSE and not ruling.table._freezing.holds():
            raise ValueError(kernels.unasked_gradient_message(ruling.table.name))
    return [] if rulings and all(own.verdict == Verdict.DROP for own in rulings) else [ticket]


@internals.around("gradient")
def _gradient(
    proceed: Callable[..., Any],
    tape: tf.GradientTape,
    target: Any,
    sources: Any,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    record = tickets.record_of(tape)
    if _thread.passes or record is None or not (record.notes or _has_loaded_ops):
        return proceed(tape, target, sources, *arguments, **keywords)
    backward, scale = _Pass(record.notes, sources), _loss_scale(record.scalings, target)
    upstream = arguments[0] if arguments else keywords.get("output_gradients")
    if (latest := _thread.latest_scaled) and upstream is latest[0]:
        scale = latest[1]()
    _thread.latest_scaled = None
    # A sum over examples multiplies the probes too, if they were added to each.
    is_one_loss = tf.is_tensor(target) and target.shape.num_elements() == 1
    probes = list(record.probes) if scale is None and backward.asked and is_one_loss else []
    if not internals.is_persistent(tape):
        record.notes, record.scalings, record.probes = [], [], []
    both = [sources, probes]
    gradients, factors = _run(backward, lambda: proceed(tape, target, both, *arguments, **keywords))
    if _has_loaded_ops:
        _end_strays(backward, tape, scale)
    if factors := [factor for factor in factors if factor is not None]:
        factor = tf.reduce_max(factors)
        return _end(backward, gradients, tf.where(factor < _LEAST_SCALE, 1.0, factor), False)
    return _end(backward, gradients, scale, scale is not None)


@internals.around("jacobian", "batch jacobian")
def _jacobian(
    proceed: Callable[..., Any], tape: tf.GradientTape, *arguments: Any, **keywords: Any
) -> Any:
    record = tickets.record_of(tape)
    if _thread.passes or record is None or not record.notes:
        return proceed(tape, *arguments, **keywords)
    backward = _Pass(record.notes, [])
    return _end(backward, _run(backward, lambda: proceed(tape, *arguments, **keywords)))


@internals.around("graph gradient")
def _graph_gradient(
    proceed: Callable[..., Any], ys: Any, xs: Any, *arguments: Any, **keywords: Any
) -> Any:
    """`tf.gradients`, and TensorFlow's own differentiation of a function or a loop."""
    graph = internals.current_graph()
    is_asked = keywords.get("src_graph") is None and not _thread.passes
    if not (is_asked and graph and tickets.was_traced_here(graph)):
        with _running(None):
            return proceed(ys, xs, *arguments, **keywords)
    backward = _Pass(tickets.trace_of(graph).notes, xs)
    return _end(backward, _run(backward, lambda: proceed(ys, xs, *arguments, **keywords)))


@internals.around("scale", "dynamic scale")
def _scale_loss(proceed: Callable[..., Any], optimizer: Any, loss: Any) -> Any:
    scaled = proceed(optimizer, loss)
    if scaled is not loss and (tickets.any_issued or _has_loaded_ops):

        def measure() -> tf.Tensor:
            return tf.cast(proceed(optimizer, tf.constant(1.0)), tf.float32)

        tickets.note_scaling(Scaling(loss, scaled), measure)
        _thread.latest_scaled = scaled, measure
    return scaled


def _loss_scale(scalings: Sequence[Scaling], target: Any) -> tf.Tensor | None:
    """A target that `scale_loss` has not seen is taken to come from the latest scaled loss."""
    for scaling in reversed(scalings):
        if target is scaling.scaled:
            return scaling.factor
    if not scalings or any(target is scaling.loss for scaling in scalings):
        return None
    return scalings[-1].factor


def _run(backward: _Pass, differentiate: Callable[[], Any]) -> Any:
    try:
        with _running(backward):
            return differentiate()
    except BaseException:
        if backward.graph is None:
            dropped = [own._replace(verdict=Verdict.DROP) for own in backward.final_rulings()]
            _run_ends(dropped, 1.0, True)
        raise


def _end(
    backward: _Pass, gradients: Any, scale: tf.Tensor | None = None, others_decide: bool = False
) -> Any:
    """Returns the gradients, which then wait for the end. It spoils them if a table's overflow.

    With `others_decide`, their own overflow keeps the tables from training.
    """
    rulings = backward.final_rulings()
    if not rulings:
        return gradients
    trained = [own for own in rulings if own.verdict in (Verdict.STEP, Verdict.WAIT)]
    for ruling in trained:
        if ruling.owner:
            ruling.owner.may_be_scaled = scale is None
    if is_replica := strategies.is_replica():  # Replicas make one step together.
        strategies.meet()
        rulings = [
            own._replace(verdict=Verdict.WAIT) if own.verdict == Verdict.STEP else own
            for own in rulings
        ]
    flat = tf.nest.flatten(gradients, expand_composites=True)
    floats = [place for place, part in enumerate(flat) if _is_float(part)]
    others_pass = True
    if others_decide and floats:
        others_pass = tf.reduce_all([tf.reduce_all(tf.math.is_finite(flat[at])) for at in floats])
    with backward.after_its_ops():
        passed = _run_ends(rulings, 1.0 if scale is None else scale, others_pass)
    if is_replica:
        _step_together(trained)
    else:
        steering.send_unclaimed([own for own in trained if own.owner and own.table._address])
    if scale is not None and floats:
        # So that Keras skips its step too, and lowers the scale.
        smallest = min(floats, key=lambda place: flat[place].shape.rank or 0)
        flat[smallest] = tf.where(passed, flat[smallest], math.nan)
    elif backward.graph is not None:
        with tf.control_dependencies([passed]):
            for place in floats:
                flat[place] = tf.identity(flat[place])
    else:
        return gradients
    if graph := internals.current_graph():
        tickets.trace_of(graph).returned.update((id(flat[at]), flat[at]) for at in floats)
    return tf.nest.pack_sequence_as(gradients, flat, expand_composites=True)


def _is_float(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def _run_ends(rulings: Sequence[Ruling], scale: Any, others_pass: Any) -> Any:
    """Returns whether the pass trained."""
    by_device = collections.defaultdict(list)
    placed = [(own, handle) for own in rulings for handle in own.table._own_backend.handles]
    for place, (ruling, handle) in enumerate(placed):
        by_device[handle.device].append((place, handle, ruling))
    claims = steering.claims([ruling.owner for ruling, _ in placed])

    def run(phase: str, passing: Any) -> list[Any]:
        results = []
        for entries in by_device.values():
            places, handles, own = zip(*entries, strict=True)
            issued = [ruling.note.ticket for ruling in own]
            claimed = tf.gather(claims, places) if len(places) != claims.shape[0] else claims
            plan = tf.convert_to_tensor([n for ruling in own for n in _plan_of(ruling)], tf.int64)
            results += [ops.carls_end_pass(handles, issued, plan, claimed, scale, passing, phase)]
        return results

    if len(by_device) <= 1:
        return next((found.finite for found in run("whole", others_pass)), True)
    checked = run("check", others_pass)
    ended = run("end", tf.reduce_all([found.finite for found in checked]))
    with tf.device("/CPU:0"):
        problems = tf.stack([found.problem for found in ended])
        first = problems[tf.argmax(tf.strings.length(problems))]
        with tf.control_dependencies([tf.raw_ops.Assert(condition=first == "", data=[first])]):
            return tf.identity(ended[0].finite)


def _plan_of(ruling: Ruling) -> tuple[int, int, int]:
    owner = ruling.owner.number if ruling.owner else 0
    return ruling.verdict.value, owner, _COSINE[ruling.note.use.similarity]


def _step_together(rulings: Sequence[Ruling]) -> None:
    for ruling in {id(own.table): own for own in rulings}.values():
        backend = ruling.table._own_backend
        for handle in backend.handles:
            strategies.share_gradients(handle)
        if ruling.verdict == Verdict.STEP:
            backend.flush()


def _end_strays(backward: _Pass, tape: tf.GradientTape, scale: tf.Tensor | None) -> None:
    """A loaded SavedModel's tables train if the gradient was asked for any of their variables."""
    uses = [ruling.note.use for ruling in backward.rulings]
    known = {id(table._anchor_value) for use in uses for table in use.tables}
    known |= {id(use.anchor.value) for use in uses if use.anchor is not None}

    def is_loaded_anchor(variable: tf.Variable) -> bool:
        return id(variable) not in known and bool(re.search(r"(^|/)anchor(_\d+)?:", variable.name))

    # By their names, since Keras saves each of its variables twice, and a tape watches only one.
    if any(map(is_loaded_anchor, tape.watched_variables())):
        with backward.after_its_ops(), tf.device("/CPU:0"):
            train = any(map(is_loaded_anchor, backward.asked.values()))
            ops.carls_end_strays(1.0 if scale is None else scale, train=train)
