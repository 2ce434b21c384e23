"""Searches, scores and samples."""

from collections.abc import Mapping

import tensorflow as tf
from typing_extensions import Unpack

from carls_lite import _checks
from carls_lite._filters import Filters, spelled_out
from carls_ops._arguments import conversions, filtering
from carls_ops._arguments.conversions import (
    Count,
    KeyLists,
    KeysLike,
    NumbersLike,
    Scalar,
    Similarity,
)
from carls_ops._backends.backend import Search
from carls_ops._base.results import SampleResult, TopKResult
from carls_ops._table.rows import Rows
from carls_ops._training import forward


def similarity_name(similarity: str | None) -> str:
    """Returns a search op's attribute. With "own", the op asks the table each time that it runs."""
    if similarity is None:
        return "own"
    return _checks.choice("similarity", similarity, conversions.SIMILARITIES)


class Searches(Rows):
    @spelled_out
    def top_k(
        self,
        inputs: NumbersLike,
        k: Count,
        *,
        similarity: str | None = None,
        recall: Scalar = 1.0,
        fallback: str | None = "popular",
        **filters: Unpack[Filters],
    ) -> TopKResult:
        """Returns the `k` best keys for each row of `inputs`, and their scores.

        Of equal scores the smaller key is first. Filters combine, and apply before the best are
        taken. If fewer than `k` keys pass, the result ends in the padding key and -inf.

        With `bias=True`, a score is the similarity over the temperature of the last loss that
        trained the table, or over 1 if none has, plus the key's bias.

        >>> table = carls.Table(2)
        >>> table.assign(["tea", "mate", "soap"], [[3, 0], [2, 1], [1, 2]])
        >>> skipped = table.tag(["mate", "soap"], "in stock")
        >>> table.top_k([1, 0], 2, with_tags="in stock", recall=0.95).keys.numpy().tolist()
        [b'mate', b'soap']

        Args:
            inputs: `[..., dim]`, finite.
            k: At most 2**20.
            similarity: `"dot"` or `"cosine"`. By default it is that of the last loss that trained
                the table, and the dot product if none has.
            recall: The mean share of the exact result to find. Below 1, the table may use an index
                that it builds and keeps up by itself. Scores are always those of the stored rows.
            fallback: With `"popular"`, a query of zeros, as an unknown user's is, gets the most
                counted keys that pass, at score 0. With `None` it gets the smallest keys, or
                those of the highest biases.
        """
        inputs = self._args.rows("inputs", inputs)
        given = filtering.filters(self._args, inputs, "top_k", filters)
        return self._search(inputs, k, similarity, given, recall, fallback)

    @spelled_out
    def neighbors(
        self,
        keys: KeysLike,
        k: Count,
        *,
        similarity: str | None = "cosine",
        recall: Scalar = 1.0,
        fallback: str | None = None,
        **filters: Unpack[Filters],
    ) -> TopKResult:
        """Returns `top_k` for each key's row, without that key itself, and without biases.

        A key without a row gets padding, or with a `fallback` the popular keys. For ragged keys,
        the lists of a filter go by their flat order.
        """
        keys = self._args.keys("keys", keys)
        flat = conversions.flat_values(keys)
        # The search reads the rows itself, so these only give the queries their shape.
        inputs = tf.zeros(tf.concat([tf.shape(flat), [self.dim]], 0))
        inputs.set_shape(flat.shape.concatenate([self.dim]))
        given = filtering.filters(self._args, inputs, "neighbors", filters)
        given["own"] = KeyLists.padded(flat)
        found = self._search(inputs, k, similarity, given, recall, fallback)
        return found if flat is keys else TopKResult(*map(keys.with_flat_values, found))

    def score(
        self, inputs: NumbersLike, keys: KeysLike, *, similarity: str | None = None
    ) -> tf.Tensor | tf.RaggedTensor:
        """Returns the score that `top_k` would give each key, or -inf without a row.

        It has the shape of `keys`, and asking for its gradient is an error.

        Args:
            inputs: `[..., dim]`, finite.
            keys: One for each row of `inputs`, or a padded or ragged list for each.
            similarity: As in `top_k`.
        """
        inputs, keys = self._args.rows("inputs", inputs), self._args.keys("keys", keys)
        lists = self._args.key_lists("keys", keys, inputs)
        scores = tf.stop_gradient(self._backend.score(inputs, lists, similarity_name(similarity)))
        message = "score has no gradient. To train by a score, multiply with the rows of lookup."
        scores = forward.without_gradient(self, scores, message, inputs)
        if not isinstance(keys, tf.RaggedTensor):
            return scores
        if scores.shape.rank == 1:
            return keys.with_flat_values(scores)
        given = tf.ones_like(keys, tf.bool).to_tensor(False, shape=tf.shape(scores, tf.int64))
        flat = tf.boolean_mask(scores, given)
        return keys.with_flat_values(tf.reshape(flat, tf.shape(keys.flat_values)))

    def build_index(self, *, similarity: str | None = None) -> None:
        """Builds the index now, which the first search with a `recall` below 1 would otherwise do.

        It follows the rows from then on, and is not saved. One that was built for the cosine is
        built again at the first search by the dot product, and then serves both.
        """
        self._backend.build_index(similarity_name(similarity))

    def _search(
        self,
        inputs: tf.Tensor,
        k: Count,
        similarity: str | None,
        filters: Mapping[str, KeyLists],
        recall: Scalar,
        fallback: str | None,
    ) -> TopKResult:
        search = Search(
            inputs,
            conversions.count("k", k),
            Similarity(similarity_name(similarity)),
            filters,
            conversions.share("recall", recall),
            _checks.is_popular(fallback),
        )
        return self._backend.top_k(search)

    def sample(
        self,
        inputs: NumbersLike,
        n: Count,
        *,
        similarity: str | None = None,
        temperature: Scalar = 1.0,
        exclude: KeysLike | None = None,
    ) -> SampleResult:
        """Draws `n` distinct keys for each row of `inputs`, from `softmax(scores / temperature)`.

        Any biases are added after this temperature, as in a loss. The draw is exact, has no
        gradient, and leaves training's random numbers alone. A short result ends in the padding
        key and -inf. The other arguments are those of `top_k`.
        """
        inputs = self._args.rows("inputs", inputs)
        name = similarity_name(similarity)
        scoring = Similarity(name, Similarity.of("dot", temperature).temperature)
        filters = {}
        if exclude is not None:
            filters["exclude"] = self._args.broadcast_lists("exclude", exclude, inputs)
        return self._backend.sample(Search(inputs, conversions.count("n", n), scoring, filters))
