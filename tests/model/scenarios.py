"""What a seed decides in the model test: a table's options, a model around it, and its data."""

import dataclasses
import math
import random
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from servers import SHARD_DEVICES

import carls_ops as carls
from model.numpy_features import RECIPES, made_key
from model.numpy_table import PADDING


def one_of(*choices):
    """Declares an option. A choice that is repeated is likelier."""
    return dataclasses.field(metadata={"choices": choices})


class Lookup(NamedTuple):
    """A lookup beside the loss. The rows of a `tied` one are added to the loss's inputs."""

    tied: bool
    training: bool | None = True
    count: bool = True


@dataclasses.dataclass(frozen=True)
class Scenario:
    seed: int

    # The table.
    store: str = one_of("local", "local", "local", "remote", "remote", "sharded")
    dim: int = one_of(1, 3, 8, 17, 33, 64, 67)
    key_dtype: str = one_of("string", "int64")
    dtype: str = one_of("float32", "float32", "float16", "bfloat16")
    bias: bool = one_of(False, True)
    own_padding_key: bool = one_of(False, True)
    initializer: str = one_of("uniform", "uniform", "normal", "constant", "zeros")
    min_count: int = one_of(1, 1, 1, 2, 5)
    room: float | None = one_of(None, None, None, 0.1, 0.6)  # max_size, as a share of the keys.
    auto_apply: bool = one_of(True, False)
    on_disk: bool = one_of(False, True)

    # Its optimizer.
    optimizer: str = one_of("sgd", "adagrad", "rowwise_adagrad", "adam", "ftrl")
    learning_rate: float = one_of(0.01, 0.1, 1.0)
    initial_accumulator: float = one_of(1e-12, 0.1)
    epsilon: float = one_of(1e-9, 1e-3)
    betas: tuple = one_of((0.9, 0.999), (0.5, 0.9))
    # The power, l1, l2, l2_shrinkage and beta.
    ftrl: tuple = one_of((-0.5, 0.0, 0.0, 0.0, 0.0), (-0.75, 0.01, 0.1, 0.05, 0.5))
    weight_decay: float = one_of(0.0, 0.1)
    clip_norm: float | None = one_of(None, None, 0.05, 1.0)

    # The model.
    objective: str = one_of("softmax", "softmax", "sigmoid", "logits")
    reduction: str = one_of("mean", "sum", "none")
    offset: float | None = one_of(None, -1.5)
    correct: bool = one_of(True, False)
    similarity: str = one_of("dot", "cosine")
    temperature: float = one_of(1.0, 0.05, 2.5)
    num_samples: int = one_of(1, 4, 9, 33, 100)
    sampler: str = one_of("uniform", "log_uniform", "frequency")
    power: float = one_of(0.75, 1.0)
    shared: bool = one_of(True, False)
    unique: bool = one_of(False, False, True)
    lookups: tuple = one_of(
        (),
        (Lookup(tied=True),),
        (Lookup(tied=True), Lookup(tied=False, count=False)),
        (Lookup(tied=False), Lookup(tied=True, training=None)),
        (Lookup(tied=True, count=False), Lookup(tied=True, training=False)),
    )
    # How a tied lookup is pooled. Without one, TensorFlow sums its rows.
    combiner: str | None = one_of(None, "sum", "mean", "sqrtn")
    weighted: bool = one_of(False, True)
    traced: bool = one_of(False, True)

    # The data.
    key_count: int = one_of(3, 12, 60, 300, 1000)
    prefilled: bool = one_of(False, True)
    positives: str = one_of("single", "padded", "ragged")
    largest_batch: int = one_of(2, 16, 16, 40)

    @classmethod
    def choices(cls):
        return {f.name: f.metadata["choices"] for f in dataclasses.fields(cls) if f.metadata}

    @classmethod
    def drawn(cls, seed):
        """Each option has its own random numbers, so a new one leaves the others as they were."""
        return cls(
            seed,
            **{
                name: random.Random(f"{seed} {name}").choice(choices)
                for name, choices in cls.choices().items()
            },
        )

    def enlarged(self):
        """Returns one with enough rows for a search index, and few enough columns for it to pay."""
        rows = {"key_count": 30_000, "prefilled": True, "room": None, "dim": 8}
        store = "local" if self.store == "sharded" else self.store
        return dataclasses.replace(self, **rows, store=store, initializer="uniform")

    @property
    def is_large(self):
        return self.key_count >= 16_384

    @property
    def clients(self):
        return 2 if self.store == "remote" else 1

    @property
    def shards(self):
        return len(SHARD_DEVICES) if self.store == "sharded" else 1

    @property
    def max_size(self):
        return self.room and max(round(self.room * self.key_count), self.shards)

    @property
    def max_memory(self):
        """Holds the keys twice, as a restore needs, with their tags and sketch, and few rows."""
        sketch = (self.min_count > 1) * 300 * self.key_count
        return self.shards * (20_000 + sketch) + 300 * self.key_count

    @property
    def shares(self):
        """The most rows that each shard keeps."""
        if self.max_size is None:
            return [math.inf] * self.shards
        return [len(range(shard, self.max_size, self.shards)) for shard in range(self.shards)]

    @property
    def initial_mean(self):
        return 0.125 if self.initializer in ("normal", "constant") else 0.0

    def rounded(self, values):
        """Returns what float32 values read as, once they are assigned."""
        return tf.cast(tf.cast(tf.constant(values, tf.float32), self.dtype), tf.float32).numpy()

    def spacing(self, values):
        """Returns how much more than float32's a step's rounding may lose."""
        relative, least = {"float16": (2**-10, 2**-24), "bfloat16": (2**-7, 0)}.get(
            self.dtype, (0, 0)
        )
        return relative * abs(values) + least

    def pools(self, lookup):
        return lookup.tied and self.combiner is not None

    def table(self, **options):
        initializer = {
            "uniform": (),
            "normal": (self.initial_mean, 0.5),
            "constant": ([self.initial_mean] * self.dim,),
            "zeros": (),
        }[self.initializer]
        optimizer = {
            "sgd": (),
            "adagrad": (self.initial_accumulator, self.epsilon),
            "rowwise_adagrad": (self.initial_accumulator, self.epsilon),
            "adam": (*self.betas, self.epsilon),
            "ftrl": (self.ftrl[0], self.initial_accumulator, *self.ftrl[1:]),
        }[self.optimizer]
        return carls.Table(
            self.dim,
            key_dtype=self.key_dtype,
            dtype=self.dtype,
            bias=self.bias,
            padding_key=Keys.padding_of(self),
            initializer=getattr(carls.initializers, self.initializer)(*initializer),
            optimizer=getattr(carls.optimizers, self.optimizer)(
                self.learning_rate,
                *optimizer,
                weight_decay=self.weight_decay,
                clip_norm=self.clip_norm,
            ),
            min_count=self.min_count,
            max_size=self.max_size,
            auto_apply=self.auto_apply,
            **options,
        )

    def sampler_config(self):
        power = [self.power] if self.sampler == "frequency" else []
        return getattr(carls.samplers, self.sampler)(*power, shared=self.shared, unique=self.unique)


class Keys:
    """Translates between a table's keys and the model's numbers, which sort as the keys do."""

    def __init__(self, scenario):
        recipes = RECIPES if scenario.key_count >= len(RECIPES) + 2 else []
        made = [made_key(scenario.key_dtype, *recipe) for recipe in recipes]
        numbers = range(scenario.key_count - 2 - len(made))
        if scenario.key_dtype == "string":
            keys = [b"\0", b"\xff\0", *(b"%d." % n * (1 + n % 7) for n in numbers)]
        else:
            keys = [-(2**63), 2**63 - 1, *((n + 2) * (-1009) ** (n % 4) for n in numbers)]
        keys = [*sorted(keys + made), self.padding_of(scenario)]
        self._keys = np.array(keys, object if scenario.key_dtype == "string" else np.int64)
        self._numbers = {key: number for number, key in enumerate(keys)} | {keys[-1]: PADDING}
        self._dtype = scenario.key_dtype
        # Those that features make, where there is room for them.
        self.made = np.array([self._numbers[key] for key in made], int)

    @staticmethod
    def padding_of(scenario):
        usual, own = (b"", b"<pad>") if scenario.key_dtype == "string" else (-1, 0)
        return own if scenario.own_padding_key else usual

    def tensor(self, numbers):
        return tf.constant(self._keys[numbers], self._dtype)

    def ragged(self, numbers):
        """Leaves out the padding of a matrix."""
        real = numbers != PADDING
        values = self.tensor(numbers[real])
        return tf.RaggedTensor.from_row_lengths(values, real.sum(-1), validate=False)

    def numbers(self, tensor):
        numbers = [self._numbers[key] for key in tensor.numpy().ravel().tolist()]
        return np.array(numbers, int).reshape(tensor.shape)


class Batch(NamedTuple):
    positives: np.ndarray  # [B, P]
    inputs: np.ndarray  # [B, D]
    weights: np.ndarray  # The gradient that arrives for the loss's result.
    keys: tuple  # [B, L] for each lookup.
    pulls: tuple  # [B, L, D] for each lookup: its gradient, or if it is pooled its weights.


class Data:
    """A scenario's random data."""

    def __init__(self, scenario):
        self.scenario = scenario
        self.rng = np.random.default_rng(scenario.seed)
        self._by_popularity = self.rng.permutation(scenario.key_count)

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def choice(self, choices):
        return choices[self.rng.integers(len(choices))]

    def keys(self, *shape, padding=0.2):
        """A few keys are common, so that they repeat within a batch and within an example."""
        ranks = (self.rng.random(shape) ** 3 * self.scenario.key_count).astype(int)
        return np.where(self.rng.random(shape) < padding, PADDING, self._by_popularity[ranks])

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def vectors(self, *shape):
        """Their norms are near 1, or now and then 0."""
        dim = self.scenario.dim
        return self.floats(*shape, dim) / dim**0.5 * (self.rng.random((*shape, 1)) > 0.03)

    def batch(self, options=None):
        options = options or self.scenario
        size = self.rng.integers(1, options.largest_batch + 1)
        widest = 1 if options.positives == "single" else min(options.num_samples, 5)
        padding = self.choice([0, 0.2, 0.2, 0.7])
        keys = [self.keys(size, self.rng.integers(1, 4)) for _ in options.lookups]
        if options.objective == "logits":
            weights = self.floats(size, options.num_samples) / options.num_samples
        else:
            weights = 1 + self.floats(*[size] * (options.reduction == "none"))
        return Batch(
            self.keys(size, self.rng.integers(1, widest + 1), padding=padding),
            self.vectors(size),
            np.asarray(weights, np.float32),
            tuple(keys),
            tuple(self.vectors(*part.shape) for part in keys),
        )

    def poisoned_batch(self):
        """Returns a batch in which one gradient, of a real key, is not finite."""
        batch, poison = self.batch(), self.choice([np.nan, np.inf])
        untied = [i for i, lookup in enumerate(self.scenario.lookups) if not lookup.tied]
        if untied and self.chance(0.5):
            batch.keys[untied[0]][0, 0] = self.keys(padding=0)
            batch.pulls[untied[0]][0, 0, -1] = poison
        else:
            batch.positives[0, 0] = self.keys(padding=0)
            batch.weights.flat[0] = poison
        return batch
