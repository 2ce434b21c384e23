"""The real tables of the model test, and the training pass that it runs on them."""

import dataclasses

import numpy as np
import tensorflow as tf

import carls_ops as carls
from model.numpy_losses import Draw, pool_weights
from model.numpy_table import PADDING
from model.scenarios import Batch


class Client:
    """A `Table` object with the scenario's model around it."""

    def __init__(self, scenario, table, keys, **loss_options):
        self.scenario, self.table, self.keys = scenario, table, keys
        self._loss_options = loss_options
        self._graph = None

    def forward(self, batch):
        """Returns the outputs, and a function that runs the backward pass."""
        return self._forward(self._tensors(batch))

    def eager_pass(self, batch):
        """Runs both passes. Returns the outputs and the gradients."""
        return self._both_passes(self._tensors(batch))

    def traced_pass(self, batch):
        """The same, as one graph for batches of any size."""
        tensors = self._tensors(batch)
        if self._graph is None:
            signature = [tf.nest.map_structure(_of_any_size, tensors)]
            self._graph = tf.function(self._both_passes, signature, autograph=False)
        return self._graph(tensors)

    def exact_pass(self, batch, reduction, weights):
        """Returns the exact loss and the inputs' gradient."""
        scoring = {"similarity": self.scenario.similarity, "temperature": self.scenario.temperature}
        positives, inputs = self.keys.tensor(batch.positives), tf.Variable(batch.inputs)
        with tf.GradientTape() as tape:
            loss = self.table.softmax_loss(
                positives, inputs, reduction=reduction, training=True, **scoring
            )
            total = loss * weights
        return loss, tape.gradient(total, [inputs, *self.table.trainable_variables])[0]

    def feature_pass(self, inputs, reads, concatenate, upstream):
        """Returns the rows of all features, side by side."""
        features = {name: carls.Feature(self.table, **read.options) for name, read in reads.items()}
        layer = carls.layers.FeatureEmbedding(features, concatenate=concatenate)
        with tf.GradientTape() as tape:
            rows = layer(inputs, training=True)
            rows = rows if concatenate else tf.concat([rows[name] for name in reads], 1)
        tape.gradient(rows, layer.trainable_variables, tf.constant(upstream))
        return rows

    def _both_passes(self, batch):
        outputs, backward = self._forward(batch)
        return outputs, backward()

    def _tensors(self, batch):
        form = self.scenario.positives
        return Batch(
            self.keys.ragged(batch.positives)
            if form == "ragged"
            else self.keys.tensor(batch.positives[:, 0] if form == "single" else batch.positives),
            tf.constant(batch.inputs),
            tf.constant(batch.weights),
            tuple(map(self.keys.tensor, batch.keys)),
            tuple(map(tf.constant, batch.pulls)),
        )

    def _forward(self, batch):
        query, temperature = batch.inputs, tf.constant(self.scenario.temperature)
        outputs, targets, upstream = {"rows": []}, [], []
        with tf.GradientTape() as tape:
            tape.watch(sources := [query, temperature])
            for lookup, keys, pull in zip(
                self.scenario.lookups, batch.keys, batch.pulls, strict=True
            ):
                pooling = {}
                if self.scenario.pools(lookup):
                    weights = pool_weights(pull) if self.scenario.weighted else None
                    pooling = {"combiner": self.scenario.combiner, "weights": weights}
                rows = self.table.lookup(keys, lookup.training, count=lookup.count, **pooling)
                outputs["rows"].append(rows)
                if lookup.tied:
                    query += rows if pooling else tf.reduce_sum(rows, 1)
                else:
                    targets.append(rows)
                    upstream.append(pull)
            outputs |= {"query": query, **self._loss(batch.positives, query, temperature)}
        targets.append(outputs["result"])
        upstream.append(batch.weights)

        def backward(asks_for_table=True):
            own = self.table.trainable_variables * asks_for_table
            return tape.gradient(targets, sources + own, upstream)[:2]

        return outputs, backward

    def _loss(self, positives, query, temperature):
        options = self.scenario
        arguments = positives, query, options.num_samples
        keywords = {
            "sampler": options.sampler_config(),
            "similarity": options.similarity,
            "temperature": temperature,
            **self._loss_options,
        }
        if options.objective == "logits":
            slots = self.table.sampled_logits(*arguments, **keywords)
            return {"result": slots.logits, "slots": slots}
        if options.objective == "sigmoid":
            keywords |= {"offset": options.offset, "correct": options.correct}
        loss = getattr(self.table, f"sampled_{options.objective}_loss")
        return {"result": loss(*arguments, reduction=options.reduction, **keywords)}


class Twin(Client):
    """Shows the draws that another table makes, by calling `sampled_logits` in place of its loss.

    It gets that table's keys, and so keeps its rows' order and counts. Its values do not matter.
    """

    def __init__(self, scenario, table, keys):
        super().__init__(dataclasses.replace(scenario, objective="logits"), table, keys)

    def _tensors(self, batch):
        """Adds an example without positives, for which no shared negative is void."""

        def extended(array, value=0):
            return np.concatenate([array, np.full_like(array[:1], value)])

        weights = np.zeros((len(batch.inputs) + 1, self.scenario.num_samples), np.float32)
        weights[0, 0] = 0 if np.isfinite(batch.weights).all() else np.nan
        return super()._tensors(
            Batch(
                extended(batch.positives, PADDING),
                extended(batch.inputs),
                weights,
                tuple(extended(keys, PADDING) for keys in batch.keys),
                tuple(map(extended, batch.pulls)),
            )
        )

    def draw(self, outputs):
        slots = outputs["slots"]
        keys, labels = self.keys.numbers(slots.keys), slots.labels.numpy() == 1
        assert np.array_equal(slots.mask, labels.any(-1)), "The mask is wrong."
        log_counts = slots.log_expected_counts.numpy().astype(float)
        return Draw(keys[:-1], labels[:-1], log_counts[:-1], keys[-1])


def _of_any_size(tensor):
    shape = [None] * tensor.shape.rank
    if isinstance(tensor, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, tensor.dtype)
    return tf.TensorSpec(shape, tensor.dtype)
