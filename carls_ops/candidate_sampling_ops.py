"""Losses and search on the table that a config and a name refer to, as CARLS has them.

Unlike `Table`'s methods, the losses add unknown positives before they sample. They take the
negative sampler of the config that they are given, else `samplers.frequency()`.
"""

import tensorflow as tf

from carls_ops import context
from carls_ops._arguments import configs, conversions
from carls_ops._arguments.conversions import KeysLike, NumbersLike
from carls_ops._backends.backend import Draw, Examples, Objective, Training
from carls_ops._base.results import TopKResult
from carls_ops._table.table import Table
from carls_ops._training.forward import BY_NAME
from carls_ops.dynamic_embedding_config_pb2 import DynamicEmbeddingConfig

__all__ = ["compute_sampled_logits", "sampled_sigmoid_loss", "sampled_softmax_loss", "top_k"]


def top_k(
    inputs: NumbersLike,
    k: int | tf.Tensor,
    de_config: DynamicEmbeddingConfig,
    var_name: str,
    service_address: str = "",
    timeout_ms: int = -1,
) -> TopKResult:
    """Returns the best `k` keys and their scores, by the config's similarity or the dot product."""
    k = conversions.count("k", k)
    table = context.get_table(var_name, de_config, service_address, timeout_ms)
    return table.top_k(inputs, k, similarity=configs.similarity(de_config))


def sampled_softmax_loss(
    positive_keys: KeysLike,
    inputs: NumbersLike,
    num_samples: int,
    de_config: DynamicEmbeddingConfig,
    var_name: str,
    service_address: str = "",
    timeout_ms: int = -1,
) -> tf.Tensor:
    """Returns the mean of `Table.sampled_softmax_loss`."""
    table = context.get_table(var_name, de_config, service_address, timeout_ms)
    examples, draw, training = _prepare(table, positive_keys, inputs, num_samples, de_config)
    return table._backend.sampled_loss(examples, draw, Objective("softmax", "mean"), training).loss


def sampled_sigmoid_loss(
    positive_keys: KeysLike,
    inputs: NumbersLike,
    num_samples: int,
    de_config: DynamicEmbeddingConfig,
    var_name: str,
    service_address: str = "",
    timeout_ms: int = -1,
) -> tf.Tensor:
    """Returns the mean sigmoid loss, with no offset and each of `p` positives labelled `1 / p`."""
    table = context.get_table(var_name, de_config, service_address, timeout_ms)
    examples, draw, training = _prepare(table, positive_keys, inputs, num_samples, de_config)
    objective = Objective("sigmoid", "mean", offset=0.0, divide_labels=True)
    return table._backend.sampled_loss(examples, draw, objective, training).loss


def compute_sampled_logits(
    positive_keys: KeysLike,
    inputs: NumbersLike,
    num_samples: int,
    de_config: DynamicEmbeddingConfig,
    var_name: str,
    service_address: str = "",
    timeout_ms: int = -1,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns `(logits, labels, keys, mask, weights)`; see `Table.sampled_logits`.

    `weights`, `[..., num_samples, dim]`, holds the slots' rows. Gradients through it train them.
    """
    table = context.get_table(var_name, de_config, service_address, timeout_ms)
    examples, draw, training = _prepare(table, positive_keys, inputs, num_samples, de_config)
    slots, weights = table._backend.sampled_logits(examples, draw, training, with_weights=True)
    return slots.logits, slots.labels, slots.keys, slots.mask, weights[..., : table.dim]


def _prepare(
    table: Table,
    positive_keys: KeysLike,
    inputs: NumbersLike,
    num_samples: int,
    config: DynamicEmbeddingConfig,
) -> tuple[Examples, Draw, Training]:
    """Adds the positives, unless the call is bad, and returns the arguments of its loss."""
    examples = table._examples(positive_keys, inputs, conversions.Similarity())
    draw = Draw(conversions.count("num_samples", num_samples), configs.default_sampler(config))
    table._backend.add_positives(examples, draw)
    return examples, draw, table._training(examples, BY_NAME)
