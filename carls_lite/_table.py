"""The read-only table."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from carls_lite import _arguments, _checks
from carls_lite._arguments import Keys, Lists, Shape
from carls_lite._native import kernels
from carls_lite._results import MostCommon, TopKResult

_FILTERS = ("exclude", "allow", "deny", "among", "with_tags", "with_any_tag", "without_tags")
# Returns the kernels' latest view of a table, and the number of its version.
Source = Callable[[], tuple[Any, int | None]]


class Table:
    """What `open` and `connect` return. Its methods are those of `carls_ops.Table`, over NumPy.

    String keys come back as bytes, and integers as int64, which `.view(np.uint64)` turns back into
    unsigned ids. Keys in lists of unequal lengths give an array of arrays. Any number of threads
    may call it, and they release the GIL.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self.refresh()

    def refresh(self) -> int | None:
        """Moves to an archive's latest version and returns its number, or reads a save again.

        Other threads go on reading meanwhile. If it fails, the table stays as it was.
        """
        view, self._version = self._source()
        self._integers = isinstance(view.padding_key, int)
        self._view = view
        return self._version

    @property
    def version(self) -> int | None:
        """The archive's version that it holds, or `None` for a save or a server."""
        return self._version

    @property
    def name(self) -> str:
        """As it was saved or served."""
        return self._view.name

    @property
    def dim(self) -> int:
        """The number of values in a row."""
        return self._view.dim

    @property
    def key_dtype(self) -> str:
        """`"string"` or `"int64"`."""
        return "int64" if self._integers else "string"

    @property
    def dtype(self) -> str:
        """How values are stored."""
        return ("float32", "float16", "bfloat16")[self._view.value_type]

    @property
    def padding_key(self) -> bytes | int:
        """The key that reads as zeros, and fills a short result."""
        return self._view.padding_key

    def stats(self) -> dict[str, Any]:
        """Returns its `"rows"`, `"bytes"`, `"index_bytes"` and `"search_recall"`."""
        return self._view.describe()

    def __len__(self) -> int:
        return self.stats()["rows"]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        rows = f"rows={len(self):_}, " if self._view.is_local else ""
        return (
            f"<carls_lite.Table {self.name!r}, {rows}dim={self.dim}, key_dtype={self.key_dtype!r}>"
        )

    def __contains__(self, key: Any) -> bool:
        if (found := self.contains(key)).ndim:
            raise _checks.wrong_type("key", key, "one key")
        return bool(found)

    def __getitem__(self, keys: Any) -> np.ndarray:
        given = self._keys(keys)
        rows = self._view.stored(given.flat)
        for missing in given.flat[np.isnan(rows[:, 0])][:1].tolist():
            raise KeyError(missing)
        return given.arranged(rows)

    __iter__ = None  # Python would else ask for the keys 0, 1 and so on.

    def lookup(
        self,
        keys: Any,
        training: bool = False,
        *,
        combiner: str | None = None,
        weights: Any = None,
    ) -> np.ndarray:
        """Returns a row for each key, or with a `combiner` for each list of keys.

        An unknown key reads as the initializer's mean, or with `training` as its initial value.
        """
        given, initial_values = self._keys(keys), _checks.flag("training", training)
        if combiner is None:
            if weights is not None:
                raise ValueError("weights are given, but there is no combiner to use them.")
            return given.arranged(self._view.lookup(given.flat, initial_values))
        _checks.choice("combiner", combiner, ("sum", "mean", "sqrtn"))
        leading = given.shape if given.starts else given.shape[:-1]
        if not leading:
            raise ValueError(
                f"keys has shape {given.shape}, but a combiner needs a batch of lists, as in "
                "[['tea', 'jam']]."
            )
        factors = None if weights is None else _arguments.weights(weights, given)
        lists = _arguments.lists("keys", given, leading)
        rows = self._view.pool(lists, factors, combiner, initial_values)
        return rows.reshape(leading + rows.shape[1:])

    def contains(self, keys: Any) -> np.ndarray:
        """Returns whether each key has a row."""
        given = self._keys(keys)
        return given.arranged(self._view.counts(given.flat) >= 0)

    def counts(self, keys: Any) -> np.ndarray:
        """Returns how often each key was trained as a lookup or a positive; 0 without a row."""
        given = self._keys(keys)
        return given.arranged(np.maximum(self._view.counts(given.flat), 0))

    def most_common(self, n: int) -> MostCommon:
        """Returns the `n` most counted keys and their counts, or all if the table has fewer."""
        keys, counts = self._view.most_common(_checks.integer("n", n, 1, kernels.MAX_COUNT))
        return MostCommon(keys[counts >= 0], counts[counts >= 0])

    def top_k(
        self,
        inputs: ArrayLike,
        k: int,
        *,
        similarity: str | None = None,
        exclude: Any = None,
        allow: Any = None,
        recall: float = 1.0,
        deny: Any = None,
        among: Any = None,
        with_tags: Any = None,
        with_any_tag: Any = None,
        without_tags: Any = None,
        fallback: str | None = "popular",
    ) -> TopKResult:
        """Returns the `k` best keys for each row of `inputs`. See `carls_ops.Table.top_k`."""
        queries = _arguments.floats("inputs", inputs)
        given = exclude, allow, deny, among, with_tags, with_any_tag, without_tags
        filters = self._filters(given, queries.shape[:-1])
        return self._search(queries, k, similarity, recall, fallback, filters)

    def neighbors(
        self,
        keys: Any,
        k: int,
        *,
        similarity: str | None = "cosine",
        exclude: Any = None,
        allow: Any = None,
        recall: float = 1.0,
        deny: Any = None,
        among: Any = None,
        with_tags: Any = None,
        with_any_tag: Any = None,
        without_tags: Any = None,
        fallback: str | None = None,
    ) -> TopKResult:
        """Returns `top_k` for each key's row, without that key. An unknown key gets padding."""
        own = self._keys(keys)
        given = exclude, allow, deny, among, with_tags, with_any_tag, without_tags
        filters = self._filters(given, own.flat.shape if own.starts else own.shape)
        filters["own"] = own.as_one_list()
        queries = np.zeros((len(own.flat), self.dim), np.float32)  # The search reads the rows.
        found = self._search(queries, k, similarity, recall, fallback, filters)
        return TopKResult(*map(own.arranged, found))

    def score(self, inputs: ArrayLike, keys: Any, *, similarity: str | None = None) -> np.ndarray:
        """Returns the score that `top_k` would give each key, or -inf without a row.

        `keys` has one key for each row of `inputs`, or a list for each.
        """
        queries, given = _arguments.floats("inputs", inputs), self._keys(keys)
        lists = _arguments.lists("keys", given, queries.shape[:-1])
        return given.arranged(self._view.score(queries, lists, _is_cosine(similarity)))

    def build_index(self, *, similarity: str | None = None) -> None:
        """Builds the index now, and not in the first search with a `recall` below 1."""
        _is_cosine(similarity)
        self._view.build_index()

    def _keys(self, keys: Any) -> Keys:
        return _arguments.keys("keys", keys, self._integers)

    def _filters(self, given: tuple[Any, ...], leading: Shape) -> dict[str, Lists]:
        filters = {}
        for place, value in enumerate(given):
            if value is not None:
                name = _FILTERS[place]
                filters[name] = _arguments.filter_lists(name, value, leading, self._integers)
        return filters

    def _search(
        self,
        queries: np.ndarray,
        k: int,
        similarity: str | None,
        recall: float,
        fallback: str | None,
        filters: dict[str, Lists],
    ) -> TopKResult:
        k, recall = _checks.integer("k", k, 1, kernels.MAX_COUNT), _checks.number("recall", recall)
        popular = fallback is not None and bool(_checks.choice("fallback", fallback, ["popular"]))
        found = self._view.search(queries, k, _is_cosine(similarity), recall, popular, filters)
        return TopKResult(*found)


def _is_cosine(similarity: str | None) -> bool | None:
    if similarity is None:  # The table's own.
        return None
    return _checks.choice("similarity", similarity, ("dot", "cosine")) == "cosine"
