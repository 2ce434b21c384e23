"""Finds each example's hardest negatives by searching the table."""

from typing import NamedTuple

import tensorflow as tf

from carls_lite import _checks
from carls_ops._arguments.conversions import Arguments, Count, KeyLists, Similarity
from carls_ops._backends.backend import Backend, Examples, Search
from carls_ops._base.native import kernels


class Hardest(NamedTuple):
    """How many of an example's slots they take, and the recall of the search for them."""

    keys: int = 0
    recall: float = 1.0

    def checked(self, num_samples: Count | None) -> "Hardest":
        keys = _checks.integer("hardest", self.keys, 0, kernels.MAX_COUNT)
        kernels.check_share("hardest_recall", _checks.number("hardest_recall", self.recall))
        if keys and num_samples is None:
            raise ValueError(f"hardest is {keys}, but the exact loss already takes every key.")
        if isinstance(num_samples, int) and keys >= num_samples:
            raise ValueError(
                f"hardest is {keys}, but must be below num_samples, which is {num_samples} and "
                "counts the positives too."
            )
        return Hardest(keys, float(self.recall))

    def appended(self, examples: Examples, backend: Backend, args: Arguments) -> Examples:
        """Returns the examples with these negatives after each list of positives, best first."""
        if self.keys == 0:
            return examples
        inputs = examples.inputs
        own = args.listed(examples.positives, inputs).to_tensor(args.padding_key)
        unmasked = tf.reduce_any(tf.not_equal(own, args.padding_key), 1)
        matrix = tf.reshape(tf.stop_gradient(inputs), [-1, args.dim + args.bias])
        queries = tf.boolean_mask(matrix[:, :-1] if args.bias else matrix, unmasked)
        search = Search(
            # The loss of such an input is NaN, which loss scaling must get to see.
            tf.where(tf.math.is_finite(queries), queries, 0.0),
            self.keys,
            Similarity(examples.similarity.name),
            {"exclude": KeyLists.padded(tf.boolean_mask(own, unmasked))},
            self.recall,
            loss_temperature=(examples.similarity.temperature,) * args.bias,
        )
        nothing = tf.fill([1, self.keys], tf.constant(args.padding_key, args.key_dtype))
        found = tf.concat([nothing, backend.top_k(search).keys], 0)
        places = tf.where(unmasked, tf.cumsum(tf.cast(unmasked, tf.int32)), 0)
        both = tf.concat([own, tf.gather(found, places)], 1)
        count, width = tf.unstack(tf.shape(both, tf.int64), 2)
        lists = KeyLists(tf.reshape(both, [-1]), tf.range(count + 1) * width)
        return examples._replace(positives=lists)
