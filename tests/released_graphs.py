"""For `released_files`: SavedModels whose graphs hold our ops, and what running them gives."""

import keras
import tensorflow as tf
from released_tables import KEYS, fill
from servers import tables_on

import carls_ops as carls

on_keys = tf.function(input_signature=[tf.TensorSpec([None], tf.string)])


class Graphs(tf.Module):
    """`read` gives the state of its table."""

    def __init__(self, **options):
        self.table = fill(carls.Table(2, seed=3, optimizer=carls.optimizers.sgd(0.125), **options))

    @on_keys
    def read(self, keys):
        return self.table.to_tensors()[1], self.table.counts(keys), self.table.step

    def queries(self, keys):
        return self.table.lookup(keys, training=True)

    def take_step(self, compute_loss):
        with tf.GradientTape() as tape:
            loss = compute_loss()
        tape.gradient(loss, self.table.trainable_variables)
        return loss


class Steps(Graphs):
    """It is also saved in shards, whose graphs are large."""

    @on_keys
    def pooled_step(self, keys):
        def loss():
            bags = self.table.lookup([keys], training=True, combiner="mean", weights=[[1.0, 2, 3]])
            return self.table.softmax_loss(keys[:1], bags, training=True)

        return self.take_step(loss)

    @on_keys
    def hardest_step(self, keys):
        options = {"hardest": 2, "similarity": "cosine", "temperature": 0.5}
        return self.take_step(
            lambda: self.table.sampled_softmax_loss(keys[::-1], self.queries(keys), 4, **options)
        )

    @on_keys
    def search(self, keys):
        self.table.tag(keys[1:], "sale")
        filters = {"with_any_tag": ["new", "sale"], "without_tags": "old", "deny": keys[:1]}
        queries = self.table.lookup(keys, training=False)
        return self.table.top_k(queries, 2, similarity="dot", exclude=keys, **filters).scores


class Rest(Graphs):
    """Features, logits and upkeep, and a function that is differentiated only after loading."""

    def __init__(self):
        super().__init__()
        features = {
            "own": carls.Feature(self.table),
            "named": carls.Feature(self.table, prefix="p"),
            "pair": carls.Feature(self.table, cross=["own", "named"]),
        }
        self.features = carls.layers.FeatureEmbedding(features, concatenate=True)

    @on_keys
    def feature_step(self, keys):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(self.features({"own": keys, "named": keys}, training=True) ** 2)
        tape.gradient(loss, self.features.trainable_variables)
        return loss

    @on_keys
    def logits_step(self, keys):
        def loss():
            logits = self.table.sampled_logits(keys, self.queries(keys), 4).logits
            return tf.reduce_mean(tf.sigmoid(logits))

        return self.take_step(loss)

    @on_keys
    def forward(self, keys):
        bags = self.table.lookup(keys[:, None], training=True, combiner="sum")
        sampled = self.table.sampled_softmax_loss(keys[::-1], self.queries(keys), 4)
        return sampled + self.table.softmax_loss(keys, bags, training=True)

    @on_keys
    def serve(self, keys):
        table, dot = self.table, {"similarity": "dot"}
        queries = table.lookup(keys, training=False)
        return (
            table.softmax_loss(keys, queries, training=False),
            table.score(queries, keys[:, None], **dot),
            table.top_k(queries, 2, allow=KEYS[:9], recall=0.9, fallback="popular", **dot).scores,
            table.neighbors(keys, 2, similarity="cosine").scores,
            table.sample(queries, 2, **dot).log_probs,
            table.top_k(queries, 1, among=tf.stack([keys, keys[::-1]], 1), **dot).scores,
            table.log_expected_counts(table.sample_negatives(2).keys, 2),
            table.most_common(2).counts,
            table.tags(keys).row_lengths(),
        )

    @on_keys
    def upkeep(self, keys):
        self.table.set_clock(7)
        self.table.set_learning_rate(0.25)
        self.table.remove(keys[:1])
        self.table.add(keys)
        self.table.assign(keys[1:2], [[1.0, 2.0]], counts=[50])
        self.table.build_index(similarity="dot")
        self.table.flush()
        self.table.untag(keys)
        self.table.scale_counts(0.5)
        return self.table.last_seen(keys), self.table.prune(4), self.table.expire(5)


class Manual(Graphs):
    def __init__(self):
        super().__init__(auto_apply=False)

    @on_keys
    def forward(self, keys):
        own = carls.samplers.uniform(shared=False)
        return self.table.sampled_sigmoid_loss(keys, self.queries(keys), 4, sampler=own)

    @on_keys
    def apply(self, keys):
        norm = self.table.gradient_norm()
        self.table.apply_gradients(1 / norm)
        return norm


class KerasStep(Graphs):
    def __init__(self, optimizer):
        super().__init__()
        keras.utils.set_random_seed(0)
        keys = keras.Input([], dtype="string")
        query = keras.layers.Dense(2)(carls.layers.DynamicEmbedding(self.table)(keys))
        self.model = keras.Model(keys, carls.layers.SampledSoftmax(self.table, 4)(query, keys))
        self.model.compile(optimizer)
        optimizer.build(self.model.trainable_variables)
        variables = [*self.model.variables, *self.model.metrics_variables, *optimizer.variables]
        self.kept = [variable.value for variable in variables]

    @on_keys
    def step(self, keys):
        self.model.train_step(keys)
        return self.model.layers[2].kernel.value


def scaled(optimizer):
    return keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=1024.0)


STEPS = ["search", "pooled_step", "hardest_step"]
# Each with its store, what makes it and the functions to call.
GRAPHS = {
    "steps": ("local", Steps, STEPS),
    "sharded_steps": ("sharded", Steps, STEPS),
    "rest": ("local", Rest, ["serve", "feature_step", "logits_step", "forward", "upkeep"]),
    "manual": ("local", Manual, ["forward", "forward", "apply"]),
    "keras_step": ("local", lambda: KerasStep(keras.optimizers.SGD(0.125)), ["step"] * 2),
    "scaled_step": ("local", lambda: KerasStep(scaled(keras.optimizers.SGD(0.125))), ["step"] * 2),
}


def run(path):
    """Yields the name of each call, and its results followed by the table's state."""
    loaded, keys = tf.saved_model.load(str(path)), tf.constant(KEYS[1:4])
    for name in GRAPHS[path.name][2]:
        if name == "forward":
            with tf.GradientTape() as tape:
                results = loaded.forward(keys)
            tape.gradient(results, tape.watched_variables())
        else:
            results = getattr(loaded, name)(keys)
        parts = tf.nest.flatten([results, loaded.read(keys)])
        yield name, [part.numpy().tolist() for part in parts]


def write(folder):
    for name, (store, make, _) in GRAPHS.items():
        with tables_on(store):
            tf.saved_model.save(make(), str(folder / name))
    return {name: list(run(folder / name)) for name in GRAPHS}
