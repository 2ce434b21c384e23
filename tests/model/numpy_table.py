"""A table in NumPy, written from the documented rules and not from the kernels.

Keys are the numbers from 0, and index every array. The padding key, -1, has the last entry.
"""

import copy
import dataclasses

import numpy as np

from model.rounded import Rounded, concatenate

PADDING = -1
TAGS = np.array([b"a", b"b", b"c"])


@dataclasses.dataclass(eq=False)
class Gradient:
    """What one lookup or loss gives to rows. All arrays have an entry for each of `keys`."""

    keys: np.ndarray
    counts: np.ndarray
    vectors: Rounded
    # How many slots each vector sums. A table may add them to the step one by one.
    terms: np.ndarray
    # Under the cosine, a vector has a part along its row, at most `radial` long. For a per-example
    # negative, that part may point as the row does at the step, and not as it did in `rows`.
    rows: np.ndarray
    radial: np.ndarray
    # Whether the key was removed after the forward pass.
    stale: np.ndarray = dataclasses.field(init=False)
    # One that came from a save is no thread's.
    restored: bool = False
    # That of its loss. A lookup has none.
    similarity: str | None = None
    # These two are those of a loss on a table with biases.
    temperature: float | None = None
    to_biases: Rounded | None = None

    def __post_init__(self):
        self.stale = np.zeros(len(self.keys), bool)

    @classmethod
    def of_lookup(cls, keys, upstream, count):
        real = keys != PADDING
        ones, vectors = np.ones(real.sum(), int), upstream[real]
        return cls(keys[real], ones * count, vectors, ones, 0 * vectors.value, 0 * ones)

    def vectors_at(self, rows):
        drift = self.radial[:, None] * abs(_unit(rows[self.keys]) - _unit(self.rows))
        to_biases = (self.to_biases or Rounded(0 * self.terms))[:, None]
        return concatenate(
            [Rounded(self.vectors.value, self.vectors.error + drift).T, to_biases.T]
        ).T


class NumpyTable:
    def __init__(self, scenario, initial_values, shard_of):
        """`initial_values` and `shard_of` have an entry for each key, since hashes decide them."""
        self.scenario = scenario
        self.initial_values, self.shard_of = initial_values, shard_of
        size = len(initial_values)
        self.stored = np.zeros(size, bool)
        self.values = Rounded(initial_values)
        self.counts = np.zeros(size, int)
        self.tags = np.zeros((size, len(TAGS)), bool)
        self.early_counts = np.zeros(size, int)
        self.used_at = np.zeros(size, int)
        self.clock, self.seen = None, np.zeros(size, int)
        self.order = np.zeros(0, int)
        self.admissions = self.evictions = 0
        self.similarity, self.temperature = "dot", 1.0
        # Biases step as rows of one value do. Without the option they stay zero.
        single = dataclasses.replace(scenario, dim=1, weight_decay=0.0, bias=False)
        self.as_rows = scenario.bias and NumpyTable(single, np.zeros((size, 1)), shard_of)
        self._start_optimizer()

    def _start_optimizer(self):
        self.step, self.learning_rate = 0, float32(self.scenario.learning_rate)
        self.slots = {
            name: Rounded(np.tile(initial, (len(self.stored), 1)))
            for name, initial in self._initial_slots().items()
        }
        self.waiting = [[] for _ in range(self.scenario.clients)]
        if self.as_rows:
            self.as_rows._start_optimizer()

    @property
    def biases(self):
        return self.as_rows.values.value[:, 0] if self.as_rows else np.zeros(len(self.stored))

    def _initial_slots(self):
        dim, first = self.scenario.dim, float32(self.scenario.initial_accumulator)
        return {
            "sgd": {},
            "adagrad": {"accumulator": np.full(dim, first)},
            "rowwise_adagrad": {"accumulator": np.full(1, first)},
            "adam": {"m": np.zeros(dim), "v": np.zeros(dim)},
            "ftrl": {"accumulator": np.full(dim, first), "linear": np.zeros(dim)},
        }[self.scenario.optimizer]

    def shards(self):
        """Returns a mask over the keys for each shard."""
        return [self.shard_of == shard for shard in range(self.scenario.shards)]

    # Reading

    def lookup(self, keys, training=True):
        rows = self.values.value[keys]
        if not training:
            rows[~self.stored[keys] & (keys != PADDING)] = self.scenario.initial_mean
        return rows

    def now(self):
        return self.step if self.clock is None else self.clock

    def stats(self):
        stats = {name: getattr(self, name) for name in ("step", "admissions", "evictions")}
        if self.scenario.shards > 1:
            stats["shard_rows"] = [(self.stored & shard).sum() for shard in self.shards()]
        return stats | {"rows": self.stored.sum()}

    def sampling_weights(self):
        """Returns each key's weight. One without a row weighs as a new row would."""
        if self.scenario.sampler == "uniform":
            return np.ones(len(self.stored))
        if self.scenario.sampler == "frequency":
            return (self.counts + 1.0) ** self.scenario.power
        ranks = np.zeros(len(self.stored))
        for shard in self.shards():
            own = self.order[shard[self.order]]
            ranks[shard] = len(own)
            ranks[own] = np.arange(len(own))
        return np.log((ranks + 2) / (ranks + 1))

    # Writing

    def add(self, keys):
        keys = keys[keys != PADDING]
        self.stored[keys] = True
        self.used_at[keys] = self.used_at.max() + 1
        self.seen[keys] = self.now()

    def assign(self, keys, values, biases=None, counts=None, slots=None):
        self.add(keys)
        values = self.scenario.rounded(values)
        if biases is not None:
            self.as_rows.assign(keys, biases[:, None])
        for place in np.flatnonzero(keys != PADDING):
            self.values[keys[place]] = values[place]
            if counts is not None:
                self.counts[keys[place]] = counts[place]
            for name, given in (slots or {}).items():
                self.slots[name][keys[place]] = given[place]

    def tag(self, keys, tags):
        """Each key has one tag."""
        self.tags[keys, np.searchsorted(TAGS, tags)] = self.stored[keys]
        return (~self.stored[keys] & (keys != PADDING)).sum()

    def untag(self, keys, tags=None):
        self.tags[keys, slice(None) if tags is None else np.searchsorted(TAGS, tags)] = False

    def remove(self, keys, under_way=()):
        """`under_way` are the gradients of forward passes whose backward pass is yet to come."""
        self._forget(keys)
        for gradients in (under_way, *self.waiting):
            for gradient in gradients:
                gradient.stale |= np.isin(gradient.keys, keys)

    def set_clock(self, value):
        if self.clock is None:
            self.seen[:] = value
        self.clock = value

    def scale_counts(self, factor):
        self.counts, self.early_counts = (
            (counts * factor).astype(int) for counts in (self.counts, self.early_counts)
        )

    def _forget(self, keys):
        self.stored[keys] = False
        self.values[keys] = self.initial_values[keys]
        self.counts[keys] = 0
        self.tags[keys] = False
        if self.as_rows:
            self.as_rows._forget(keys)
        for name, initial in self._initial_slots().items():
            self.slots[name][keys] = initial
        if np.isin(keys, self.order).any():
            self.order = self.order[:0]  # None is promised any more.

    def follow(self, order):
        """Takes from a table's keys what the rules leave open, and checks the rest.

        They leave open which of equally old rows `max_size` evicts, and in part the order.
        """
        kept = np.isin(np.arange(len(self.stored)), order)
        assert kept.sum() == len(order), "A key has two rows."
        extra = np.flatnonzero(kept & ~self.stored)
        assert not extra.size, f"The keys {extra} should have no row."
        gone = self.stored & ~kept
        for shard, share in zip(self.shards(), self.scenario.shares, strict=True):
            size = (kept & shard).sum()
            assert size <= share, f"{size} rows are more than max_size allows, {share}."
            if (lost := np.flatnonzero(gone & shard)).size:
                assert (self.stored & shard).sum() > share, f"The keys {lost} should have a row."
                assert size >= 0.9 * share, f"Eviction left {size} rows of {share}."
                oldest = self.used_at[kept & shard].min()
                assert self.used_at[lost].max() <= oldest, f"Older rows than {lost} have stayed."
        self.evictions += gone.sum()
        self._forget(np.flatnonzero(gone))
        for shard in self.shards():
            before, now = self.order[shard[self.order]], order[shard[order]]
            assert np.array_equal(before, now[: len(before)]), "The rows changed their order."
        self.order = order

    # Training

    def gradient_norm(self, client):
        """It also covers what the step will drop, though it need not where a key was removed."""
        gradients = self.waiting[client]
        if not gradients:
            return Rounded(0)
        keys, _, vectors, terms, stale = _joined(
            gradients, self.values.value * self.stored[:, None]
        )
        vectors.error[stale] += abs(vectors.value[stale])
        distinct, places = np.unique(keys, return_inverse=True)
        return vectors.sum_by(places, len(distinct), terms).norm()

    def apply_gradients(self, client, scale=1.0):
        gradients, self.waiting[client] = self.waiting[client], []
        if not gradients:
            return
        self.step += 1
        for gradient in gradients:
            self.similarity = gradient.similarity or self.similarity
            self.temperature = gradient.temperature or self.temperature
        keys, counts, vectors, terms, stale = _joined(gradients, self.values.value)
        self._count(np.bincount(keys, counts * ~stale, len(self.stored)).astype(int))
        live = self.stored[keys] & ~stale
        touched, places = np.unique(keys[live], return_inverse=True)
        sums = vectors[live].sum_by(places, len(touched), terms[live]) * float32(scale)
        scored = np.isin(touched, [key for g in gradients if g.to_biases for key in g.keys])
        for shard in self.shards():
            own = shard[touched]
            clipped = self._clipped(sums[own])
            self._update(touched[own], clipped[:, :-1])
            if self.as_rows:
                self._update_biases(touched[own & scored], clipped[scored[own], -1:])

    def _update_biases(self, keys, g):
        """One whose gradient may be zero may also stay as it is."""
        rows, unsure = self.as_rows, keys[(abs(g.value) <= g.error)[:, 0]]
        rows.step, rows.learning_rate = self.step, self.learning_rate
        arrays = rows.values, *rows.slots.values()
        before = [array[unsure] for array in arrays]
        rows._update(keys, g)
        for array, old in zip(arrays, before, strict=True):
            array.error[unsure] += abs(array.value[unsure] - old.value) + old.error

    def _count(self, counts):
        self.early_counts += counts * ~self.stored
        admitted = ~self.stored & (counts > 0) & (self.early_counts >= self.scenario.min_count)
        self.counts += counts * self.stored + self.early_counts * admitted
        self.early_counts[admitted] = 0
        self.admissions += admitted.sum()
        self.add(np.flatnonzero(admitted | self.stored & (counts > 0)))

    def _clipped(self, gradient):
        if self.scenario.clip_norm is None:
            return gradient
        bound = float32(self.scenario.clip_norm)
        return gradient * gradient.norm().through(lambda norm: bound / np.maximum(norm, bound))

    def _update(self, keys, g):
        if self.scenario.optimizer == "ftrl":
            values = self._follow_the_leader(keys, g)
        else:
            values = self._decayed(keys) - self.learning_rate * self._direction(keys, g)
        self.values[keys] = self._once_stored(values)

    def _once_stored(self, values):
        spacing = self.scenario.spacing(abs(values.value) + values.error)
        return Rounded(values.value, values.error + spacing)

    def _follow_the_leader(self, keys, g):
        power, l1, l2, shrinkage, beta = map(float32, self.scenario.ftrl)
        rate, rows = self.learning_rate, self._decayed(keys)

        def raised():
            return self.slots["accumulator"][keys].through(lambda x: np.maximum(x, 0) ** -power)

        before = raised()
        self.slots["accumulator"][keys] += g * g
        self.slots["linear"][keys] += g + 2 * shrinkage * rows - (raised() - before) / rate * rows
        excess = self.slots["linear"][keys].through(lambda x: np.clip(x, -l1, l1) - x)
        return excess / (raised() / rate + (2 * l2 + beta / rate))

    def _direction(self, keys, g):
        options = self.scenario
        epsilon = float32(options.epsilon)
        if options.optimizer == "sgd":
            direction = g
        elif options.optimizer == "adam":
            beta_1, beta_2 = map(float32, options.betas)
            m, v = self.slots["m"][keys], self.slots["v"][keys]
            self.slots["m"][keys] = m = m + (g - m) * (1 - beta_1)
            self.slots["v"][keys] = v = v + (g * g - v) * (1 - beta_2)
            unbiased = np.sqrt(1 - beta_2**self.step) / (1 - beta_1**self.step)
            direction = unbiased * m / (v.sqrt() + epsilon)
        else:
            squares = g * g
            if options.optimizer == "rowwise_adagrad":
                squares = squares.sum(-1, keepdims=True) / options.dim
            self.slots["accumulator"][keys] += squares
            direction = g / (self.slots["accumulator"][keys].sqrt() + epsilon)
        return direction

    def _decayed(self, keys):
        rows = self.values[keys]
        return rows - rows * self.learning_rate * float32(self.scenario.weight_decay)

    def norm_of_step_to(self, after, keys):
        """Returns the norm of the gradient that took these rows to their state in `after`.

        It is read off the two states, so it does not depend on this model's gradients.
        """
        options = self.scenario
        if options.optimizer == "sgd":
            moved = keys[(after.values.value[keys] != self.values.value[keys]).any(-1)]
            unrounded = self._once_stored(after.values[moved])
            return ((self._decayed(moved) - unrounded) / self.learning_rate).norm()
        name = "m" if options.optimizer == "adam" else "accumulator"
        moved = keys[(after.slots[name].value[keys] != self.slots[name].value[keys]).any(-1)]
        old, new = self.slots[name][moved], after.slots[name][moved] * 1  # It was rounded once.
        if name == "m":
            return (old + (new - old) / (1 - float32(options.betas[0]))).norm()
        return ((new - old).sum() * (options.dim / old.value.shape[1])).sqrt()

    # Saving

    def saved(self, client):
        """Returns a copy, with this client's waiting gradients alone."""
        saved = copy.deepcopy(self)
        saved.waiting = [saved.waiting[client]]
        return saved

    def restored(self, scenario, client, optimizer_state):
        """Returns what a table of `scenario` is, once this client has restored this save."""
        table = copy.deepcopy(self)
        table.scenario = scenario
        table.waiting = [table.waiting[0] if c == client else [] for c in range(scenario.clients)]
        if not optimizer_state:
            table._start_optimizer()
            table.seen *= table.clock is not None  # A clock that is the step starts anew.
        if self.scenario.max_size is None:
            by_count = self.order[np.argsort(self.counts[self.order], kind="stable")]
            table.used_at[by_count] = np.arange(len(by_count))
        return table


def float32(number):
    return float(np.float32(number))


def _unit(rows):
    norms = np.linalg.norm(rows, axis=-1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)


def _joined(gradients, rows):
    """Returns their keys, counts, vectors, terms and staleness, each as one array."""
    return (
        np.concatenate([gradient.keys for gradient in gradients]),
        np.concatenate([gradient.counts for gradient in gradients]),
        concatenate([gradient.vectors_at(rows) for gradient in gradients]),
        np.concatenate([gradient.terms for gradient in gradients]),
        np.concatenate([gradient.stale for gradient in gradients]),
    )
