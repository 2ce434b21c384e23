"""Measures how well a table ranks held-out keys."""

import logging
import numbers
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from carls_lite import _checks, _progress
from carls_ops._arguments.conversions import KeysLike, NumbersLike
from carls_ops._models import baselines, ranks
from carls_ops._table.searches import similarity_name
from carls_ops._table.table import Table

_log = logging.getLogger("carls_ops")
_BASELINES = {
    "popular_": "its most counted keys",
    "recent_": "the keys that are popular lately",
    "repeat_": "each query's earlier keys",
}
_MOST_QUERIES = 1024
_MOST_RESULTS = 1 << 20


def evaluate(
    table: Table,
    queries: NumbersLike,
    positive_keys: KeysLike,
    *,
    k: int | Sequence[int] = (10, 20),
    exclude: KeysLike | None = None,
    similarity: str | None = None,
    recent: KeysLike | None = None,
    history: KeysLike | None = None,
) -> dict[str, Any]:
    """Ranks all of a table's keys for each query. Returns recall, NDCG and MRR at each `k`.

    Each is a mean over the queries that have positives. It is also given for baselines, such as the
    table's most counted keys in `popular_recall_at_10`, and a model that does worse is logged as a
    warning. The figures are floats, or scalar tensors in a `tf.function`.

    A positive ranks behind every key of its score that is no positive. So ties earn nothing, and a
    query of zeros is a miss, although `top_k` would answer it with the popular keys.

    >>> table = carls.Table(2)
    >>> table.assign(["tea", "jam", "soap"], [[2, 0], [1, 2], [0, 1]], counts=[1, 5, 9])
    >>> seen = [["tea"], []]
    >>> figures = carls.evaluate(table, [[1, 0], [0, 1]], ["jam", "jam"], k=1, exclude=seen)
    >>> figures["recall_at_1"], figures["popular_recall_at_1"]
    (1.0, 0.0)

    Args:
        table: The rows to rank.
        queries: `[..., dim]`.
        positive_keys: The keys to find: one for each query, or a padded or ragged list. One that
            has no row is a miss.
        k: One cutoff or several.
        exclude: Keys to leave out of each ranking, such as a user's training items, as in `top_k`.
        similarity: As in `top_k`: by default, the one that the table was last trained with.
        recent: The keys of the latest events, oldest first. It adds the baseline `recent_`, which
            ranks keys by how often they are among those.
        history: Each query's earlier keys, oldest first, padded or ragged. It adds the baseline
            `repeat_`, which ranks them in the same way, and then the popular keys. `exclude`
            applies to every baseline.
    """
    args = _checks.instance("table", table, Table)._args
    cutoffs = ranks.cutoffs("k", [k] if isinstance(k, numbers.Number) else k)
    if not cutoffs:
        raise ValueError(f"k is {k!r}, but must hold a cutoff.")
    similarity_name(similarity)
    given = args.rows("queries", queries)
    lists = args.key_lists("positive_keys", positive_keys, given, "queries")
    positives = args.listed(lists, given)
    denied, excluded = _exclusions(table, exclude, given)
    rows = tf.reshape(given, [-1, table.dim])
    real = tf.not_equal(positives.values, table.padding_key)
    unmasked = tf.unique(tf.boolean_mask(positives.value_rowids(), real)).y
    count, most = tf.size(unmasked), max(cutoffs)
    size = max(1, min(_MOST_QUERIES, _MOST_RESULTS // most))
    measures = [(name, cutoff) for cutoff in cutoffs for name in ranks.MEASURES]
    eager = tf.executing_eagerly()
    rankings = _baselines(table, given, recent, history, denied, most)

    def baseline_sums(places: tf.Tensor, by: str) -> tf.Tensor:
        wanted = tf.gather(positives, places)
        left_out = None if excluded is None else tf.gather(excluded, places)
        ranked = rankings[by] if by == "recent_" else tf.gather(rankings[by], places)
        hits = baselines.hits(ranked, wanted, left_out, most, table.padding_key)
        figures = tf.stack([hits.measure(*measure) for measure in measures])
        return tf.cast(tf.reduce_sum(figures, 1), tf.float64)

    def sums_of(places: tf.Tensor, fallback: str | None) -> tf.Tensor:
        def add_settled(places: tf.Tensor, spare: tf.Tensor, sums: tf.Tensor) -> tuple[Any, ...]:
            inputs = tf.gather(rows, places)
            best, scores = table.top_k(
                tf.zeros_like(inputs) if fallback else inputs,
                ranks.depth(most, spare),
                similarity=similarity,
                exclude=None if excluded is None else tf.gather(excluded, places),
                deny=denied,
                fallback=fallback,
            )
            if fallback:
                is_padding = best == table.padding_key
                scores = tf.where(is_padding, tf.constant(-1, tf.int64), table.counts(best))
            hits = ranks.hits(best, scores, tf.gather(positives, places), table.padding_key)
            figures = tf.stack([hits.measure(*measure) for measure in measures])
            is_open = hits.is_open(scores, most)
            sums += tf.cast(tf.reduce_sum(tf.where(is_open, 0.0, figures), 1), tf.float64)
            # Only a query with more than `spare` positives is searched again.
            return tf.boolean_mask(places, is_open), 8 * spare, sums

        start = places, tf.constant(1), tf.zeros([len(measures)], tf.float64)
        return tf.while_loop(lambda places, *_: tf.size(places) > 0, add_settled, start)[-1]

    def add_batch(start: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        places = unmasked[start : start + size]
        searched = [sums_of(places, None), sums_of(places, "popular")]
        sums += tf.concat([*searched, *(baseline_sums(places, by) for by in rankings)], 0)
        if eager:
            progress.update(len(places))
        return start + size, sums

    prefixes = ("", "popular_", *rankings)
    names = [f"{by}{name}_at_{cutoff}" for by in prefixes for name, cutoff in measures]
    title, total = f"Evaluating {table.name}", int(count) if eager else None
    with _progress.bar(title, " queries", total, anywhere=eager) as progress:
        start = tf.constant(0), tf.zeros([len(names)], tf.float64)
        _, sums = tf.while_loop(lambda start, _: start < count, add_batch, start)
    means = sums / tf.cast(tf.maximum(count, 1), tf.float64)
    if not eager:
        return dict(zip(names, tf.unstack(means, len(names)), strict=True))
    figures = dict(zip(names, means.numpy().tolist(), strict=True))
    _warn(table.name, int(count), figures, f"recall_at_{most}")
    return figures


def _baselines(
    table: Table, queries: tf.Tensor, recent: Any, history: Any, denied: tf.Tensor | None, k: int
) -> dict[str, Any]:
    args, found = table._args, {}
    denied = tf.constant([], table.key_dtype) if denied is None else denied

    def kept(keys: tf.Tensor) -> tf.Tensor:
        return baselines.are_kept(keys, denied, table.padding_key)

    if recent is not None:
        popular = baselines.commonest(args.flat_keys("recent", recent))
        found["recent_"] = popular[kept(popular)]
    if history is not None:
        lists = args.listed(
            args.key_lists("history", history, queries, "queries"), queries, "history"
        )
        lists = tf.ragged.boolean_mask(lists, lists.with_values(kept(lists.values)))
        popular = popular if found else table.most_common(_MOST_RESULTS).keys
        found["repeat_"] = baselines.repeats(lists, popular[kept(popular)], k)
    return found


def _exclusions(
    table: Table, exclude: KeysLike | None, queries: tf.Tensor
) -> tuple[tf.Tensor | None, tf.RaggedTensor | None]:
    """Returns the keys that all queries leave out, or else a list for each."""
    if exclude is None:
        return None, None
    args = table._args
    keys = args.keys("exclude", exclude)
    if keys.shape.rank == 2 and keys.shape[0] == 1:
        return tf.reshape(args.flat_keys("exclude", keys), [-1]), None
    lists = args.key_lists("exclude", keys, queries, "queries")
    return None, args.listed(lists, queries, "exclude")


def _warn(name: str, count: int, figures: dict[str, float], recall: str) -> None:
    own = figures[recall]
    best, baseline = max((figures.get(by + recall, 0), what) for by, what in _BASELINES.items())
    if count == 0:
        _log.warning('No query for table "%s" has a positive, so every figure is 0.', name)
    elif own < best:
        _log.warning(
            'Table "%s" has a %s of %.4f, but %s alone reach %.4f. The model '
            "has too few steps, or too many, or was trained with another similarity. A user's id "
            "overfits sooner than the mean of the user's items.",
            *(name, recall, own, baseline, best),
        )
