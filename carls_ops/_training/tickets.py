"""Gives each forward call that may train a ticket, and notes it on the tapes that record.

A gradient op stages the rows' gradient under the ticket. `passes.py` later decides its fate. A
traced function takes a new ticket at each call, which also says whether a tape records that call
and whether the table is frozen: see kernels/client/ticket.h.
"""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from carls_ops._backends.core import Core
from carls_ops._base import internals

RECORDED, FROZEN = 1, 2
_CALL_BITS = 38


@dataclasses.dataclass(frozen=True)
class Use:
    """How some tables take part in a forward pass."""

    tables: tuple[Core, ...]
    # The Keras layers whose call this is in, innermost first.
    layers: tuple[keras.Layer, ...] = ()
    # The weight that stands for the rows, if the layer is one of ours.
    anchor: keras.Variable | None = None
    # That of a loss.
    similarity: str | None = None
    # Whether it is a loss, and another table may have made its inputs.
    is_fed: bool = False
    # CARLS's functions train at every gradient.
    by_name: bool = False

    @property
    def is_layer_frozen(self) -> bool:
        return self.anchor is not None and not self.anchor.trainable


class Note(NamedTuple):
    use: Use
    ticket: tf.Tensor


class Scaling(NamedTuple):
    """A call of an optimizer's `scale_loss`."""

    loss: Any = None
    scaled: Any = None
    factor: Any = None


@dataclasses.dataclass(eq=False)
class Record:
    """What a tape, or a backward pass that computes anew, has seen in one graph."""

    graph: tf.Graph | None
    notes: list[Note] = dataclasses.field(default_factory=list)
    scalings: list[Scaling] = dataclasses.field(default_factory=list)
    probes: list[tf.Tensor] = dataclasses.field(default_factory=list)


class Trace:
    """What we keep with a graph."""

    def __init__(self) -> None:
        self.notes: list[Note] = []
        # What to call for the input that replaces each of these captures, by its id.
        self.at_each_call: dict[int, Callable[[], tf.Tensor]] = {}
        # The gradients that its passes have returned, by their ids.
        self.returned: dict[int, tf.Tensor] = {}
        # What its optimizers will claim of each owner's passes, by the owner's number.
        self.claims: dict[int, int] = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.records: list[Record] = []
        self.number = next(_threads) % (1 << 22) + 1


_threads, _calls = itertools.count(), itertools.count(1)
_thread = _Thread()
any_issued = False


def open_records(graph: tf.Graph | None) -> list[Record]:
    return [record for record in _thread.records if record.graph is graph]


def opened(record: Record) -> None:
    _thread.records.append(record)


def closed(record: Record | None) -> None:
    if record in _thread.records:
        _thread.records.remove(record)


def record_of(tape: tf.GradientTape) -> Record | None:
    return vars(tape).get("_carls_record")


def trace_of(graph: tf.Graph) -> Trace:
    if not hasattr(graph, "_carls_trace"):
        graph._carls_trace = Trace()
    return graph._carls_trace


def was_traced_here(graph: tf.Graph) -> bool:
    """As opposed to loaded."""
    return hasattr(internals.around_control_flow(graph), "_carls_trace")


@internals.around("tape starts")
def _start(proceed: Callable[..., None], tape: tf.GradientTape) -> None:
    proceed(tape)
    opened(vars(tape).setdefault("_carls_record", Record(internals.current_graph())))


@internals.around("tape stops")
def _stop(proceed: Callable[..., None], tape: tf.GradientTape) -> None:
    proceed(tape)
    closed(record_of(tape))


def issue(use: Use, flags: Sequence[int] | None = None) -> tf.Tensor:
    """Returns a ticket for each table. `flags` are those that an inner function has set."""
    global any_issued
    any_issued, graph = True, internals.current_graph()
    records = open_records(graph)
    common = (RECORDED if records else 0) | (FROZEN if graph is None and use.is_layer_frozen else 0)
    flags = [
        own | common | (FROZEN if table._freezing.holds(graph) else 0)
        for table, own in zip(use.tables, flags or itertools.repeat(0), strict=False)
    ]
    call = next(_calls) % (1 << _CALL_BITS)
    if graph is None:
        number = (_thread.number << _CALL_BITS | call) << 2
        ticket = internals.host_integers([number | own for own in flags])
    elif graph.building_function:
        # A SavedModel keeps this. Without a number, it leaves its gradients as strays.
        stored = [
            (call << 2 if own & RECORDED else 0)
            | own
            | (FROZEN if table._freezing.holds() or use.is_layer_frozen else 0)
            for table, own in zip(use.tables, flags, strict=True)
        ]
        ticket = _at_each_call(graph, functools.partial(issue, use, flags), stored)
    else:
        with tf.control_dependencies(None):
            ticket = tf.constant([call << 2 | own for own in flags], tf.int64)
    for record in records:
        record.notes.append(Note(use, ticket))
    if graph is not None:
        trace_of(graph).notes.append(Note(use, ticket))
    return ticket


def _at_each_call(graph: tf.Graph, make: Callable[[], tf.Tensor], stored: list[int]) -> tf.Tensor:
    """Returns an input of a function, for which each call takes a new result of `make`."""
    captured = internals.host_integers(stored)
    trace_of(graph).at_each_call[id(captured)] = make
    return internals.new_capture(graph, captured)


def as_called(read: Callable[[], list[int]], stored: list[int]) -> tf.Tensor:
    """Returns what `read` does now or, in a function, at each call. A SavedModel has `stored`."""
    graph = internals.current_graph()
    if graph is None:
        return internals.host_integers(read())
    if not graph.building_function:
        return tf.constant(read(), tf.int64)
    return _at_each_call(graph, lambda: as_called(read, stored), stored)


@internals.around("function call")
def _call(
    proceed: Callable[..., Any], function: Any, tensor_inputs: Any, captured_inputs: list[Any]
) -> Any:
    if trace := getattr(function.graph, "_carls_trace", None):
        makers = trace.at_each_call
        captured_inputs = [
            makers[id(given)]() if id(given) in makers else given for given in captured_inputs
        ]
    return proceed(function, tensor_inputs, captured_inputs)


def note_scaling(scaling: Scaling, measure: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Tells the tapes that record, also those around each call of a function."""
    graph = internals.current_graph()
    if records := open_records(graph):
        for record in records:
            record.scalings.append(scaling._replace(factor=measure()))
    elif graph is not None and graph.building_function:
        return _at_each_call(graph, lambda: note_scaling(Scaling(), measure), [0])
    return internals.host_integers([0])


def probe(anchor: keras.Variable) -> tf.Tensor:
    """Returns a zero for a layer's losses, whose gradient shows a loss scale put on by hand.

    It also gives the anchor of a frozen table a gradient, without which Keras would warn.
    """
    zero = 0.0 * anchor.value
    for record in open_records(internals.current_graph()):
        record.probes.append(zero)
    return zero


def may_be_recorded() -> bool:
    """Whether a tape records now, or may record a call of the function that is being traced."""
    return not tf.executing_eagerly() or bool(open_records(None))


def is_recorded() -> bool:
    """Whether a tape records now, and so every call of what is being traced."""
    return bool(open_records(internals.current_graph()))


def has(ticket: tf.Tensor, flag: int) -> tf.Tensor:
    return tf.bitwise.bitwise_and(ticket[0], tf.constant(flag, tf.int64)) != 0
