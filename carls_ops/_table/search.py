"""Searching a table, and sampling from its scores."""

from typing import Any, NamedTuple

import tensorflow as tf

from carls_ops import _arguments, _checks, _stock
from carls_ops._table.base import Base


class TopKResult(NamedTuple):
    """The best keys and their scores, best first."""

    keys: tf.Tensor
    scores: tf.Tensor


class SampleResult(NamedTuple):
    """Keys in the order drawn, and the log of each one's probability in the whole softmax."""

    keys: tf.Tensor
    log_probs: tf.Tensor


class Search(Base):
    def top_k(
        self,
        inputs: Any,
        k: int | tf.Tensor,
        *,
        similarity: str = "dot",
        exclude: Any = None,
        allow: Any = None,
    ) -> TopKResult:
        """Returns the exact `k` best keys for each row of `inputs`, and their scores.

        Of equal scores the smaller key is first. A short result ends in the padding key and -inf.

        Args:
            inputs: `[..., dim]`, finite.
            k: At most 2**20.
            similarity: `"dot"` or `"cosine"`.
            exclude: Keys to leave out for each query, padded or ragged.
            allow: One list of keys, to which all queries are limited.
        """
        inputs = self._args.rows("inputs", inputs)
        allowed = self._args.keys("allow", [] if allow is None else allow)
        if allowed.shape.rank not in (1, None):
            raise ValueError(f"allow has shape {allowed.shape}, but must be one list of keys.")
        k = _arguments.count("k", k)
        similarity = _checks.choice("similarity", similarity, _arguments.SIMILARITIES)
        if frozen := _stock.frozen(self):
            allowed = None if allow is None else allowed
            return TopKResult(*frozen.top_k(inputs, k, similarity == "cosine", exclude, allowed))
        keys, scores = self._ops.top_k(
            inputs,
            k,
            *self._excluded(exclude, inputs),
            allowed,
            similarity=similarity,
            has_exclude=exclude is not None,
            has_allow=allow is not None,
        )
        return TopKResult(keys, scores)

    def sample(
        self,
        inputs: Any,
        n: int | tf.Tensor,
        *,
        similarity: str = "dot",
        temperature: float | tf.Tensor = 1.0,
        exclude: Any = None,
    ) -> SampleResult:
        """Draws `n` distinct keys for each row of `inputs`, from `softmax(scores / temperature)`.

        The draw is exact, has no gradient, and leaves training's random numbers alone. A short
        result ends in the padding key and -inf. The other arguments are those of `top_k`.
        """
        inputs = self._args.rows("inputs", inputs)
        scoring = _arguments.Similarity.of(similarity, temperature)
        keys, log_probs, *_ = self._ops.sample(
            inputs,
            _arguments.count("n", n),
            *self._excluded(exclude, inputs),
            scoring.temperature,
            similarity=scoring.name,
            has_exclude=exclude is not None,
        )
        return SampleResult(keys, log_probs)

    def _excluded(self, exclude: Any, inputs: tf.Tensor) -> tuple[tf.Tensor, Any]:
        if exclude is None:
            return tf.constant([], self._args.key_dtype), []
        return self._args.key_lists("exclude", exclude, inputs)
