"""The description of one input of a model with many."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from carls_lite import _checks
from carls_ops._arguments import bagging
from carls_ops._arguments.conversions import Keys, KeysLike
from carls_ops._table import pooling
from carls_ops._table.table import Table


@dataclasses.dataclass(frozen=True, eq=False)
class Feature:
    """Says how `carls.layers.FeatureEmbedding` turns an input into rows of a table.

    With a `prefix` or a `cross`, the inputs may be strings or integers, whichever the table has.

    >>> feature = carls.Feature(carls.Table(8), prefix="likes", cross=["user", "genres"])
    >>> feature.keys([7], [["drama", "war"]]).numpy().tolist()
    [[b'likes:7|drama', b'likes:7|war']]

    Args:
        table: The rows. Several features may share one.
        combiner: Pools a list of keys, as in `Table.lookup`.
        prefix: Keeps this feature's keys apart from those with another prefix in the same table.
        cross: The names of two or more inputs to read, in place of the feature's own. Each has one
            key or a list for each example, and every combination of their keys is looked up.
        weights: The name of the input that holds the combiner's weights. In a cross they go with
            the first input that has lists.
    """

    table: Table
    _: dataclasses.KW_ONLY
    combiner: str | None = None
    prefix: str | None = None
    cross: Sequence[str] | None = None
    weights: str | None = None

    def __post_init__(self) -> None:
        _checks.instance("table", self.table, Table)
        if self.combiner is not None:
            _checks.choice("combiner", self.combiner, bagging.COMBINERS)
        if self.prefix is not None:
            _checks.table_name("prefix", self.prefix)
        if self.weights is not None:
            _checks.instance("weights", self.weights, str, ", the name of an input")
            bagging.check_weighted(self.combiner, "weights")
        if self.cross is not None:
            object.__setattr__(self, "cross", _checked_cross(self.cross))

    def keys(self, *inputs: KeysLike) -> Keys:
        """Returns the table's keys for the feature's input, or for each of those that it crosses.

        Use them to read or assign the feature's rows with the table's own methods.
        """
        names = self._inputs("keys")
        if len(inputs) != len(names):
            raise ValueError(f"keys got {len(inputs)} inputs, but the feature reads {len(names)}.")
        named = {f"inputs[{number}]": value for number, value in enumerate(inputs)}
        bags = bagging.of(self.table._args, "keys", named, None, self._prefix)
        return bags.arrange(pooling.made_keys(self.table, bags))

    @property
    def _prefix(self) -> bytes:
        return (self.prefix or "").encode()

    def _inputs(self, name: str) -> Sequence[str]:
        return self.cross or [name]

    def _request(self, name: str, inputs: Mapping[str, Any]) -> pooling.Request:
        named = {f"inputs[{own!r}]": inputs[own] for own in self._inputs(name)}
        weights = self.weights and (f"inputs[{self.weights!r}]", inputs[self.weights])
        label = f"Feature {name!r}"
        bags = bagging.of(
            self.table._args, label, named, self.combiner, self._prefix, weights or None
        )
        return pooling.Request(self.table, bags)


def _checked_cross(cross: object) -> tuple[str, ...]:
    if not isinstance(cross, list | tuple) or not all(isinstance(name, str) for name in cross):
        raise _checks.wrong_type("cross", cross, "a list of the names of inputs")
    if len(set(cross)) < max(len(cross), 2):
        raise ValueError(f"cross is {list(cross)}, but must name two or more inputs, each once.")
    return tuple(cross)
