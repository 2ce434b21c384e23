"""The table over NumPy."""

import itertools
import os
import random
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from carls_lite import _arguments, _checks, _filters, _paths, _progress
from carls_lite._arguments import Keys
from carls_lite._filters import Filters
from carls_lite._native import kernels
from carls_lite._results import MostCommon, TopKResult

if TYPE_CHECKING:
    from typing_extensions import Unpack

DTYPES = ("float32", "float16", "bfloat16")  # By their numbers in a config.
# Returns the kernels' latest view of a table, and the number of its version.
Source = Callable[[], tuple[Any, int | None]]

_unnamed = itertools.count(1)


class Table:
    """Rows by key. Its methods are those of `carls_ops.Table`, over NumPy.

    String keys come back as bytes, and integers as int64, which `.view(np.uint64)` turns back into
    unsigned ids. Keys in lists of unequal lengths give an array of arrays. Any number of threads
    may call it, and they release the GIL. The tables of `open` and `connect` are read-only.

    >>> import carls_lite
    >>> items = carls_lite.Table(2)
    >>> items.assign(["tea", "jam"], [[1, 0], [0, 1]])
    >>> items.top_k([1, 0], 1).keys.tolist()
    [b'tea']

    Args:
        dim: The number of values in a row, at most 16,384.
        name: Appears in error messages, and is saved with it.
        key_dtype: `"string"` (any bytes, up to 64 KiB) or `"int64"`.
        dtype: How values are stored: `"float32"`, `"float16"` or `"bfloat16"`.
        bias: Gives each row a number that is added to its scores.
        padding_key: The key that reads as zeros and is never stored. By default `""` or -1.
    """

    _source: Source | None = None
    _version: int | None = None

    def __init__(
        self,
        dim: int,
        *,
        name: str | None = None,
        key_dtype: str = "string",
        dtype: str = "float32",
        bias: bool = False,
        padding_key: str | bytes | int | None = None,
    ) -> None:
        config = kernels.default_config(
            _checks.integer("dim", dim, 1, kernels.MAX_DIM),
            DTYPES.index(_checks.choice("dtype", dtype, DTYPES)),
            _checks.padding_key(padding_key, key_dtype),
            random.getrandbits(63),
            _checks.flag("bias", bias),
        )
        name = f"table_{next(_unnamed)}" if name is None else _checks.table_name("name", name)
        self._view = kernels.View(name.encode(), config)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A carls_lite.Table cannot be pickled or copied. Save it, and open that.")

    @classmethod
    def _of(cls, source: Source) -> "Table":
        table = cls.__new__(cls)
        table._source = source
        table.refresh()
        return table

    def refresh(self) -> int | None:
        """Moves to an archive's latest version and returns its number, or reads a save again.

        Other threads go on reading meanwhile. If it fails, the table stays as it was. So does a
        table that `open` has not made.
        """
        if self._source:
            self._view, self._version = self._source()
        return self._version

    @property
    def version(self) -> int | None:
        """The archive's version that it holds, or `None` if it was not opened from one."""
        return self._version

    @property
    def name(self) -> str:
        """As it was given, saved or served, or else `table_` and a number."""
        return self._view.name

    @property
    def dim(self) -> int:
        """The number of values in a row."""
        return self._view.dim

    @property
    def key_dtype(self) -> str:
        """`"string"` or `"int64"`."""
        return "int64" if self._view.has_integers else "string"

    @property
    def dtype(self) -> str:
        """How values are stored."""
        return DTYPES[self._view.value_type]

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
        rows = self._view.stored(given)
        for missing in given.flat[np.isnan(rows[..., 0]).reshape(-1)][:1].tolist():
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
            return given.arranged(self._view.lookup(given, initial_values, False))
        _checks.choice("combiner", combiner, ("sum", "mean", "sqrtn"))
        factors = None if weights is None else _arguments.weights(weights, given)
        rows = self._view.pool([given], factors, combiner, initial_values, b"", 0)
        return rows.reshape(*given.shape, self.dim) if given.starts else rows

    def biases(self, keys: Any) -> np.ndarray:
        """Returns each key's bias, or 0 without a row."""
        _checks.has_biases(self.name, self._view.bias)
        given = self._keys(keys)
        return given.arranged(self._view.lookup(given, True, True)[..., -1].copy())

    def contains(self, keys: Any) -> np.ndarray:
        """Returns whether each key has a row."""
        given = self._keys(keys)
        return given.arranged(self._view.counts(given)[1])

    def counts(self, keys: Any) -> np.ndarray:
        """Returns how often each key was trained as a lookup or a positive; 0 without a row."""
        given = self._keys(keys)
        return given.arranged(self._view.counts(given)[0])

    def most_common(self, n: int) -> MostCommon:
        """Returns the `n` most counted keys and their counts, or all if the table has fewer."""
        keys, counts = self._view.most_common(_checks.integer("n", n, 1, kernels.MAX_COUNT))
        return MostCommon(keys[counts >= 0], counts[counts >= 0])

    def tags(self, keys: Any) -> np.ndarray:
        """Returns an array with an array of sorted tags for each key, or just that for one key."""
        given = self._keys(keys)
        tags, starts = self._view.tags(given)
        lists = Keys(tags, given.result_shape, starts.tolist())
        return given.arranged(lists.arranged(tags)) if given.shape else tags

    def to_numpy(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns all keys and their rows, in the order added until a row is removed."""
        return self._view.export()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for `open` or `carls_ops.Table.load`, whole or not at all.

        An opened table has no optimizer's state, so a trainer loads its save with SGD.
        """
        path = _paths.checked("path", path)
        with _progress.of_files(f"Saving {path}"):
            self._view.save(os.fsencode(path))

    def assign(
        self,
        keys: Any,
        values: ArrayLike,
        counts: ArrayLike | None = None,
        *,
        biases: ArrayLike | None = None,
    ) -> None:
        """Creates or overwrites rows. Of duplicates the last wins.

        Args:
            keys: Of any shape, or ragged.
            values: A finite row for each key.
            counts: An integer for each key, or one for all. Without it, a row keeps its count.
            biases: The same of finite numbers, for a table with `bias=True`.
        """
        given = self._keys(keys)
        rows = _arguments.rows(values, given, self.dim)
        if biases is not None:
            _checks.has_biases(self.name, self._view.bias)
            rows = _arguments.with_biases(rows, biases, given)
        self._view.assign(given, rows, _arguments.counts(counts, given), biases is not None)

    def remove(self, keys: Any) -> None:
        """Removes these keys' rows, with their counts and tags. Ignores unknown keys."""
        self._view.remove(self._keys(keys))

    def tag(self, keys: Any, tags: Any) -> int:
        """Adds tags to rows, as `carls_ops.Table.tag` does. Returns how many keys have no row."""
        given = self._keys(keys)
        return self._view.tag(given, _arguments.tags(tags, given))

    def untag(self, keys: Any, tags: Any = None) -> None:
        """Takes these tags off the keys' rows, or all of their tags."""
        given = self._keys(keys)
        self._view.untag(given, None if tags is None else _arguments.tags(tags, given))

    @_filters.spelled_out
    def top_k(
        self,
        inputs: ArrayLike,
        k: int,
        *,
        similarity: str | None = None,
        recall: float = 1.0,
        fallback: str | None = "popular",
        **filters: "Unpack[Filters]",
    ) -> TopKResult:
        """Returns the `k` best keys for each row of `inputs`. See `carls_ops.Table.top_k`."""
        queries, given = _arguments.floats("inputs", inputs), self._conditions("top_k", filters)
        options = _search_options(k, similarity, recall, fallback)
        return TopKResult(*self._view.search(queries, *options, given, None))

    @_filters.spelled_out
    def neighbors(
        self,
        keys: Any,
        k: int,
        *,
        similarity: str | None = "cosine",
        recall: float = 1.0,
        fallback: str | None = None,
        **filters: "Unpack[Filters]",
    ) -> TopKResult:
        """Returns `top_k` for each key's row, without that key. An unknown key gets padding."""
        own, given = self._keys(keys), self._conditions("neighbors", filters)
        # The search reads the rows itself, so these only give the queries their shape.
        queries = np.zeros((*own.result_shape, self.dim), np.float32)
        options = _search_options(k, similarity, recall, fallback)
        return TopKResult(*map(own.arranged, self._view.search(queries, *options, given, own)))

    def score(self, inputs: ArrayLike, keys: Any, *, similarity: str | None = None) -> np.ndarray:
        """Returns the score that `top_k` would give each key, or -inf without a row.

        `keys` has one key for each row of `inputs`, or a list for each.
        """
        queries, given = _arguments.floats("inputs", inputs), self._keys(keys)
        return given.arranged(self._view.score(queries, given, _is_cosine(similarity)))

    def build_index(self, *, similarity: str | None = None) -> None:
        """Builds the index now, and not in the first search with a `recall` below 1."""
        self._view.build_index(_is_cosine(similarity))

    def _keys(self, keys: Any) -> Keys:
        return _arguments.keys("keys", keys, self._view.has_integers)

    def _conditions(self, method: str, filters: Mapping[str, Any]) -> dict[str, Keys]:
        return {
            name: _arguments.keys(name, value, self._view.has_integers and name in _filters.OF_KEYS)
            for name, value in _filters.given(method, filters).items()
        }


def _search_options(
    k: int, similarity: str | None, recall: float, fallback: str | None
) -> tuple[int, bool | None, float, bool]:
    k, recall = _checks.integer("k", k, 1, kernels.MAX_COUNT), _checks.number("recall", recall)
    return k, _is_cosine(similarity), recall, _checks.is_popular(fallback)


def _is_cosine(similarity: str | None) -> bool | None:
    if similarity is None:  # The table's own.
        return None
    return _checks.choice("similarity", similarity, ("dot", "cosine")) == "cosine"
