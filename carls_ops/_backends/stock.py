"""A read-only copy of a table made of stock TensorFlow ops, which stands in for it in an export."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from carls_ops._arguments import configs
from carls_ops._arguments.bagging import Bags, Flat
from carls_ops._arguments.conversions import Arguments, Count, KeyLists, checked_count
from carls_ops._backends import stock_filters, stock_keys
from carls_ops._backends.backend import Backend, Contents, Reading, Search
from carls_ops._base.eager import outside_traces
from carls_ops._base.results import TopKResult
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

# Begins the names of the nodes that give a search's keys and scores.
SEARCH_RESULT = "carls_top_k_"
_CPU = "/device:CPU:0"
_kept = functools.partial(tf.Variable, trainable=False)
# While an export is traced: its backends so far, by their tables' ids.
copies: "contextvars.ContextVar[dict[int, StockBackend] | None]" = contextvars.ContextVar(
    "copies", default=None
)


def _on_copy(method: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a method once the rows are copied, and on the CPU.

    A GPU has no strings or hash tables, and its `top_k` orders equal scores in any way.
    """

    @functools.wraps(method)
    def pinned(self: "StockBackend", *args: Any) -> Any:
        if not self.is_filled:
            outside_traces(self._fill)
        with tf.device(_CPU):
            return method(self, *args)

    return pinned


class StockBackend(Backend, tf.Module):
    """Holds all data in variables and a mutable hash table: a graph's constants stop at 2 GB.

    It copies the rows when they are first read, from what `read` returns.
    """

    is_live = False

    def __init__(
        self, arguments: Arguments, read: Callable[[], tuple[DynamicEmbeddingConfig, Contents]]
    ) -> None:
        tf.Module.__init__(self)
        Backend.__init__(self, arguments)
        self._args, self._read = arguments, read
        self.is_filled = False

    @property
    def resources(self) -> NoReturn:
        raise ValueError(
            "An export can only look up, search, score and test the keys of table "
            f'"{self._args.table_name}". Export the model that serves, without losses or changes '
            "to the table."
        )

    def _fill(self) -> None:
        with tf.device(_CPU):
            self._copy(*self._read())
        self.is_filled = True

    def _copy(self, config: DynamicEmbeddingConfig, contents: Contents) -> None:
        cosine, temperature, keys, values, counts, tags = contents
        self._similarity = "cosine" if cosine else "dot"
        self._seed = config.seed
        self._dtype = configs.dtype(config)
        self._initializer = config.knowledge_bank_config.initializer
        self._size = len(keys)
        # tf.math.top_k puts the lower index first, which so is the smaller key.
        order = np.argsort(keys.numpy())
        keys = tf.gather(keys, order)
        # One more place, for keys that have no row.
        padding = tf.constant([self._padding], keys.dtype)
        self._keys = _kept(tf.concat([keys, padding], 0))
        if self._args.bias:
            values, biases = values[:, :-1], tf.pad(tf.gather(values[:, -1], order), [[0, 1]])
            self._biases, self._temperature = _kept(biases), float(temperature)
        in_order = (order[1:] > order[:-1]).all()  # Then a second copy can be spared.
        self._values = _kept(values if in_order else tf.gather(values, order))
        norms = [tf.norm(tf.cast(part, tf.float64), axis=1) for part in _blocks(self._values)]
        self._norms = _kept(tf.cast(tf.concat(norms, 0), tf.float32))
        self._counts = _kept(tf.gather(counts, order))
        self._popular = _kept(np.argsort(-self._counts.numpy(), kind="stable").astype(np.int32))
        self._tags = stock_filters.FrozenTags(tf.gather(tags, order))
        self._places = tf.lookup.experimental.MutableHashTable(keys.dtype, tf.int64, self._size)
        self._places.insert(keys, tf.range(self._size, dtype=tf.int64))

    def release(self) -> None:
        """Frees the data, which traces that TensorFlow has cached would keep."""
        del self._read  # It would keep the table.
        if not self.is_filled:
            return
        self._places.remove(self._keys)
        self._tags.release()
        for variable in self.variables:
            tf.raw_ops.DestroyResourceOp(resource=variable.handle)

    def build_index(self, similarity: str) -> None:
        """An export's searches are exact."""

    def feature_keys(self, bags: Bags) -> Flat:
        return stock_keys.flatten(bags, self._args)

    @_on_copy
    def size(self) -> tf.Tensor:
        return tf.constant(self._size, tf.int64)

    @_on_copy
    def contains(self, keys: tf.Tensor) -> tf.Tensor:
        return self._find(keys) < self._size

    @_on_copy
    def lookup(self, keys: tf.Tensor, reading: Reading) -> tf.Tensor:
        return self._rows(keys, bool(reading.initial_values))

    @_on_copy
    def biases(self, keys: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._biases.value(), self._find(keys))

    def _rows(self, keys: tf.Tensor, initial_values: bool = False) -> tf.Tensor:
        unknown = self._initial_values(keys) if initial_values else self._mean()
        unknown = tf.cast(tf.cast(unknown, self._dtype), tf.float32)
        rows = tf.where(tf.equal(keys, self._padding)[..., None], 0.0, unknown)
        if self._size == 0:
            return rows
        places = self._find(keys)
        nearest = tf.minimum(places, self._size - 1)
        with self._beside_values() as values:
            stored = tf.gather(values, nearest)
        return tf.where((places < self._size)[..., None], stored, rows)

    @_on_copy
    def most_common(self, n: Count) -> tuple[tf.Tensor, tf.Tensor]:
        places = self._popular[: checked_count("n", n)]
        return tf.gather(self._keys, places), tf.gather(self._counts, places)

    @_on_copy
    def tags(self, keys: tf.Tensor) -> tf.RaggedTensor:
        return self._tags.of(self._find(tf.reshape(keys, [-1])))

    @_on_copy
    def score(self, inputs: tf.Tensor, keys: KeyLists, similarity: str) -> tf.Tensor:
        cosine = self._is_cosine(similarity)
        queries = self._queries(inputs, cosine)
        flat = tf.reshape(keys.keys, [-1])
        owners = stock_filters.as_ragged(keys, inputs).value_rowids()
        scores = tf.reduce_sum(tf.gather(queries, owners) * self._rows(flat), 1)
        places = self._find(flat)
        if cosine:
            scores = _cosines(scores, tf.gather(tf.pad(self._norms, [[0, 1]]), places))
        if self._args.bias:
            scores = scores / self._temperature + self.biases(flat)
        return tf.reshape(tf.where(places < self._size, scores, -math.inf), tf.shape(keys.keys))

    @_on_copy
    def top_k(self, search: Search) -> TopKResult:
        own = search.filters.get("own")
        inputs, cosine = search.inputs, self._is_cosine(search.similarity.name)
        if own is not None:
            inputs = tf.where(self.contains(own.keys)[..., None], self._rows(own.keys), 0.0)
        queries = self._queries(inputs, cosine)
        with self._beside_values() as values:
            scores = tf.matmul(queries, values, transpose_b=True)
        if cosine:
            scores = _cosines(scores, self._norms)
        if self._args.bias and own is None:
            by_count = tf.reduce_all(queries == 0, 1, keepdims=True) & search.popular
            scores = tf.where(by_count, 0.0, scores / self._temperature + self._biases.value()[:-1])
        for name, lists in search.filters.items():
            passes = stock_filters.passing(name, lists, search.inputs, self._find, self._tags)
            scores = tf.where(passes, scores, -math.inf)
        if own is not None and not search.popular:
            scores = tf.where(self.contains(tf.reshape(own.keys, [-1, 1])), scores, -math.inf)

        k = tf.cast(checked_count("k", search.k), tf.int32)
        best, places = tf.math.top_k(scores, tf.minimum(k, self._size))
        if self._size > 0 and (search.popular or own is not None):
            places = self._popular_for_zeros(queries, scores, places)
        missing = [[0, 0], [0, tf.maximum(k - self._size, 0)]]
        scores = tf.pad(best, missing, constant_values=-math.inf)
        keys = tf.gather(
            self._keys, tf.where(scores > -math.inf, tf.pad(places, missing), self._size)
        )
        shape = tf.concat([tf.shape(search.inputs)[:-1], [k]], 0)
        return TopKResult(
            tf.reshape(keys, shape, name=f"{SEARCH_RESULT}keys"),
            tf.reshape(scores, shape, name=f"{SEARCH_RESULT}scores"),
        )

    def _popular_for_zeros(
        self, queries: tf.Tensor, scores: tf.Tensor, places: tf.Tensor
    ) -> tf.Tensor:
        """The scores of a query of zeros tie, so the order in which they stand decides."""
        zeros = tf.where(tf.reduce_all(queries == 0, 1))

        def reordered() -> tf.Tensor:
            popular = self._popular.value()
            by_count = tf.gather_nd(tf.transpose(tf.gather_nd(scores, zeros)), popular[:, None])
            ranks = tf.math.top_k(tf.transpose(by_count), tf.shape(places)[1]).indices
            return tf.tensor_scatter_nd_update(
                places, zeros, tf.gather_nd(popular, ranks[..., None])
            )

        return tf.cond(tf.size(zeros) > 0, reordered, lambda: places)

    def _is_cosine(self, similarity: str) -> bool:
        return (self._similarity if similarity == "own" else similarity) == "cosine"

    def _queries(self, inputs: tf.Tensor, cosine: bool) -> tf.Tensor:
        queries = tf.reshape(inputs, [-1, self._dim])
        queries = tf.debugging.check_numerics(queries, "inputs must be finite")
        if not cosine:
            return queries
        wide = tf.cast(queries, tf.float64)
        norms = tf.norm(wide, axis=1, keepdims=True)
        return tf.cast(tf.math.divide_no_nan(wide, norms), tf.float32)

    @contextlib.contextmanager
    def _beside_values(self) -> Iterator[tf.Tensor]:
        """Yields all rows, uncopied, and places ops on the device that they get when loaded.

        Do not gather from the variable itself: TensorFlow would then copy it at each whole read.
        """
        with tf.device(None):
            values = self._values.value()
            with values.graph.colocate_with(values):
                yield values

    def _find(self, keys: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(self._places.lookup(keys), keys.shape)

    def _mean(self) -> tf.Tensor:
        uniform = self._initializer.random_uniform_initializer
        # Of these terms, those of the other initializers are zero.
        mean = uniform.low / 2 + uniform.high / 2 + self._initializer.random_normal_initializer.mean
        return tf.constant(list(self._initializer.default_embedding.value) or [mean] * self._dim)

    def _initial_values(self, keys: tf.Tensor) -> tf.Tensor:
        """Follows Initializer::Fill, which docs/file-format.md defines."""
        kind = self._initializer.WhichOneof("initializer")
        if not kind.startswith("random"):
            return self._mean()
        dim = self._dim
        uniform = stock_keys.uniform_pairs(self._seed, keys, (dim + 1) // 2)
        if kind == "random_uniform_initializer":
            bounds = self._initializer.random_uniform_initializer
            width, low = np.float64(bounds.high - bounds.low), np.float64(bounds.low)
            pairs = tf.cast(tf.cast(uniform, tf.float64) * width + low, tf.float32)
        else:
            normal = self._initializer.random_normal_initializer
            radius = normal.stddev * tf.sqrt(-2 * tf.math.log(uniform[..., :1]))
            angle = 2 * math.pi * uniform[..., 1:]
            pairs = normal.mean + radius * tf.concat([tf.cos(angle), tf.sin(angle)], -1)
        rows = tf.reshape(pairs, [-1, dim + dim % 2])[:, :dim]
        return tf.reshape(rows, tf.concat([tf.shape(keys), [dim]], 0))


def _cosines(products: tf.Tensor, norms: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(tf.math.divide_no_nan(products, norms), -1.0, 1.0)


def _blocks(values: tf.Variable) -> Iterator[tf.Tensor]:
    rows = max(1, 2**22 // values.shape[1])
    return (values[start : start + rows] for start in range(0, values.shape[0] + 1, rows))
