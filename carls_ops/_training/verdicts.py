"""Which tables a gradient trains, by what it was asked for. docs/training.md has the rules."""

import dataclasses
import enum
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from carls_ops._backends.core import Core
from carls_ops._training.tickets import Note, Use


class Verdict(enum.IntEnum):
    """As in kernels/client/pass_end.h."""

    DROP = 0
    STEP = 1
    WAIT = 2
    REFUSE = 3


@dataclasses.dataclass
class Owner:
    """A layer's weight, whose optimizer steps the tables that are used through the layer."""

    number: int
    tables: dict[int, Core] = dataclasses.field(default_factory=dict)
    # Whether the weight is an anchor of ours, whose value is free for us to use.
    is_anchor: bool = False
    # Whether its latest backward pass knew of no loss scale, and so undid none.
    may_be_scaled: bool = False
    # Whether no optimizer has come since that pass.
    is_unclaimed: bool = False


_owners: dict[int, Owner] = {}


def owner_of(weight: keras.Variable) -> Owner | None:
    return _owners.get(id(weight))


def owner_for(weight: keras.Variable, tables: Iterable[Core]) -> Owner:
    if id(weight) not in _owners:
        _owners[id(weight)] = Owner(id(weight))
        weakref.finalize(weight, _owners.pop, id(weight))
    _owners[id(weight)].tables.update((id(table), table) for table in tables)
    return _owners[id(weight)]


class Ruling(NamedTuple):
    table: Core
    note: Note
    verdict: Verdict
    owner: Owner | None = None


def asked_variables(sources: Any) -> dict[int, tf.Variable]:
    """Returns the variables among a gradient's sources, by their ids."""
    flat = tf.nest.flatten(sources)
    values = (source.value if isinstance(source, keras.Variable) else source for source in flat)
    return {id(value): value for value in values if isinstance(value, tf.Variable)}


def rule(
    notes: Sequence[Note], asked: dict[int, tf.Variable], graph: tf.Graph | None
) -> list[Ruling]:
    """Returns a ruling for each table of each note. The notes are in the order of their calls."""
    rulings = []
    # A tape does not tell what flows where, so a table feeds every loss that comes after it.
    feeds = False
    for note in reversed(notes):
        use = note.use
        rulings += [_rule_one(note, table, asked, feeds, graph) for table in use.tables]
        feeds = feeds or (use.is_fed and id(use.tables[0]._anchor_value) in asked)
    # A table takes one step. If any of its gradients waits for an optimizer, they all do.
    owners = {id(ruling.table): ruling.owner for ruling in rulings if ruling.owner}
    return [
        ruling._replace(verdict=Verdict.WAIT, owner=owners[id(ruling.table)])
        if ruling.verdict == Verdict.STEP and id(ruling.table) in owners
        else ruling
        for ruling in rulings
    ]


def _rule_one(
    note: Note, table: Core, asked: dict[int, tf.Variable], feeds: bool, graph: tf.Graph | None
) -> Ruling:
    use = note.use
    if table._freezing.holds(graph) or not (asked or use.by_name):
        return Ruling(table, note, Verdict.DROP)
    weights = _weights_of(use)
    wanted = [id(weight.value) in asked for weight in weights]
    if wanted and all(wanted) and table._auto_apply:
        return Ruling(table, note, Verdict.WAIT, owner_for(weights[0], [table]))
    if use.by_name or feeds or id(table._anchor_value) in asked or (wanted and all(wanted)):
        return Ruling(table, note, Verdict.STEP)
    if wanted and not any(wanted):
        return Ruling(table, note, Verdict.DROP)
    return Ruling(table, note, Verdict.REFUSE if table._auto_apply else Verdict.STEP)


def _weights_of(use: Use) -> list[keras.Variable]:
    """Returns the weights of the layer that the table is used through."""
    if use.anchor is not None:
        return [use.anchor]
    return next(filter(None, (layer.trainable_weights for layer in use.layers)), [])
