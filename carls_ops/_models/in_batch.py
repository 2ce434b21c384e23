"""The softmax over a batch's own labels."""

from collections.abc import Callable

import tensorflow as tf

from carls_lite import _checks
from carls_ops import samplers
from carls_ops._arguments import conversions
from carls_ops._arguments.conversions import KeysLike, NumbersLike, Scalar, Similarity
from carls_ops._backends.backend import Reading
from carls_ops._base.native import kernels
from carls_ops._models.counter import Counter
from carls_ops._table import pooling
from carls_ops._table.table import Table
from carls_ops._training.forward import BARE
from carls_ops.candidate_sampling.candidate_sampler_config_pb2 import CandidateSamplerConfig


def in_batch_softmax_loss(
    items: Table | Counter,
    positive_keys: KeysLike,
    inputs: NumbersLike,
    *,
    tower: Callable[..., tf.Tensor] | None = None,
    num_sampled: int = 0,
    sampler: CandidateSamplerConfig | None = None,
    reduction: str = "mean",
    similarity: str = "dot",
    temperature: Scalar = 1.0,
) -> tf.Tensor:
    """Returns the cross entropy of each label against the batch's others, and any drawn negatives.

    A key's score is corrected by how often it is expected from both sources, so that the model
    learns the true probabilities and not each key's over its popularity.

    >>> items = carls.Table(4, seed=0)
    >>> with tf.GradientTape() as tape:
    ...     loss = carls.in_batch_softmax_loss(items, ["tea", "jam"], tf.zeros([2, 4]))
    >>> _ = tape.gradient(loss, items.trainable_variables)
    >>> round(float(loss), 3), len(items)
    (0.693, 2)

    Args:
        items: What counts the labels. A `Table` does so when their gradient arrives, and a
            `Counter` in this call, unless its table is frozen.
        positive_keys: One label for each example. An example with the padding key adds nothing.
        inputs: `[..., dim]`.
        tower: Returns a vector for each of the distinct candidates. It is called as
            `tower(keys, rows)`, or for a `Counter`, which needs one, as `tower(keys)`. By default
            the vectors are the table's rows.
        num_sampled: How many negatives to draw beside the labels. They give rare keys their turn.
        sampler: For those, with replacement. By default `uniform()`.
        reduction: As in `Table.sampled_softmax_loss`.
        similarity: The same.
        temperature: The same.
    """
    table = _table_of(items, tower)
    num_sampled = _checks.integer("num_sampled", num_sampled, 0, kernels.MAX_COUNT)
    if sampler is not None and num_sampled == 0:
        raise ValueError("A sampler is given, but num_sampled is 0, so it would draw nothing.")
    sampler = samplers.uniform() if sampler is None else sampler
    reduction = _checks.choice("reduction", reduction, conversions.REDUCTIONS)
    scoring = Similarity.of(similarity, temperature)
    inputs = conversions.floats("inputs", inputs) if tower else table._args.rows("inputs", inputs)
    labels = _labels(table, positive_keys, inputs)

    unmasked = tf.not_equal(labels, table.padding_key)
    own = tf.boolean_mask(labels, unmasked)
    if isinstance(items, Counter):
        items.update(own)
    drawn = own[:0]
    if num_sampled:
        drawn = table.sample_negatives(num_sampled, sampler=sampler).keys
        drawn = tf.boolean_mask(drawn, tf.not_equal(drawn, table.padding_key) & (tf.size(own) > 0))
    # A key stands for all its copies, an example's label too: so none needs a mask.
    keys, places, copies = tf.unique_with_counts(tf.concat([own, drawn], 0))
    biases = tf.math.log(tf.cast(copies, tf.float32))
    biases -= _log_expected_counts(table, keys, tf.size(own), num_sampled, sampler)

    if isinstance(items, Counter):
        assert tower is not None
        vectors = tower(keys)
    else:
        biased = (scoring.temperature,) * table._args.bias
        reading = Reading(BARE.of([table], scoring.name, inputs), True, biased=biased)
        uncounted = reading._replace(counted=False)
        rows = tf.concat(
            [pooling.read(table, own, reading), pooling.read(table, drawn, uncounted)], 0
        )
        first = tf.math.unsorted_segment_min(tf.range(tf.size(places)), places, tf.size(keys))
        rows = _take(rows, first)
        if biased:
            rows, biases = rows[:, :-1], biases + rows[:, -1]
        vectors = rows if tower is None else tower(keys, rows)
        if tower is not None:  # The tower's own tables feed this loss too.
            BARE.of([table], inputs=conversions.floats("The tower's result", vectors))
    flat = tf.reshape(inputs, [tf.size(labels), tf.shape(inputs)[-1]])
    queries = _take(flat, tf.where(unmasked)[:, 0])
    losses = _cross_entropies(
        queries, _checked(vectors, keys, inputs), biases, places[: tf.size(own)], scoring
    )
    if reduction == "none":
        spread = tf.scatter_nd(tf.where(unmasked), losses, tf.shape(labels, tf.int64))
        return tf.reshape(spread, tf.shape(inputs)[:-1])
    divisor = tf.maximum(tf.size(own), 1) if reduction == "mean" else 1
    return tf.reduce_sum(losses) / tf.cast(divisor, tf.float32)


def _table_of(items: Table | Counter, tower: Callable[..., tf.Tensor] | None) -> Table:
    if not isinstance(items, Table | Counter):
        raise _checks.wrong_type("items", items, "a Table or a Counter")
    if not callable(tower) and (tower is not None or isinstance(items, Counter)):
        raise _checks.wrong_type("tower", tower, "a function that makes the items' vectors")
    return items.table if isinstance(items, Counter) else items


def _labels(table: Table, positive_keys: KeysLike, inputs: tf.Tensor) -> tf.Tensor:
    keys = table._args.keys("positive_keys", positive_keys)
    if isinstance(keys, tf.RaggedTensor) or not keys.shape.is_compatible_with(inputs.shape[:-1]):
        raise ValueError(
            f"positive_keys has shape {keys.shape}, but for inputs of shape {inputs.shape} it must "
            f"have shape {inputs.shape[:-1]}: one label for each."
        )
    return tf.reshape(keys, [-1])


def _log_expected_counts(
    table: Table, keys: tf.Tensor, labels: tf.Tensor, drawn: int, sampler: CandidateSamplerConfig
) -> tf.Tensor:
    """A batch's labels follow the counts. A key can be drawn too, and then the two add up."""
    as_label = table.log_expected_counts(keys, 1, sampler=samplers.frequency(power=1))
    as_label += tf.math.log(tf.cast(labels, tf.float32))
    if drawn == 0:
        return as_label
    as_drawn = table.log_expected_counts(keys, drawn, sampler=sampler)
    return tf.reduce_logsumexp(tf.stack([as_label, as_drawn]), 0)


def _take(rows: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """As `tf.gather`, but its gradient is a plain tensor, which any op can take on."""
    return tf.gather(rows[None], places, axis=1)[0]


def _checked(vectors: NumbersLike, keys: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
    result = conversions.floats("The tower's result", vectors)
    wanted = keys.shape.concatenate(inputs.shape[-1:])
    if not result.shape.is_compatible_with(wanted):
        raise ValueError(
            f"The tower's result has shape {result.shape}, but must have shape {wanted}: a vector "
            "as long as an input for each key."
        )
    return result


def _cross_entropies(
    queries: tf.Tensor,
    vectors: tf.Tensor,
    biases: tf.Tensor,
    labels: tf.Tensor,
    scoring: Similarity,
) -> tf.Tensor:
    if scoring.name == "cosine":
        queries, vectors = _directions(queries), _directions(vectors)
    # TensorFlow refuses a softmax without classes, so there is always a void one.
    scores = tf.matmul(
        queries / scoring.temperature, tf.pad(vectors, [[0, 1], [0, 0]]), transpose_b=True
    )
    logits = scores + tf.concat([biases, [kernels.VOID_LOGIT]], 0)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def _directions(vectors: tf.Tensor) -> tf.Tensor:
    """A vector of zeros counts as having norm 1, as in a table's own losses."""
    squares = tf.reduce_sum(tf.square(vectors), 1, keepdims=True)
    return vectors * tf.math.rsqrt(tf.where(squares > 0, squares, 1.0))
