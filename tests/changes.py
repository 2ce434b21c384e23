"""Seeded writes of every kind, for tests of what must follow them."""

import numpy as np
from support import train

import carls_ops as carls

DIM = 6
OPTIONS = {
    "plain": {},
    "bounded": {"max_size": 900, "min_count": 2, "optimizer": carls.optimizers.adam()},
    "manual": {"auto_apply": False, "optimizer": carls.optimizers.rowwise_adagrad()},
}


def keys_of(numbers):
    """Every third is too long to lie in its row's record."""
    return [f"{'a long key, number ' * int(number % 3 == 0)}{number}" for number in numbers]


def fill(table):
    table.assign(keys_of(range(1000)), np.random.default_rng(0).normal(size=(1000, DIM)))
    return table


def change(table, random):
    """Makes one call that writes."""
    keys = keys_of(random.integers(1100, size=random.integers(1, 12)))
    rows = random.normal(size=(len(keys), DIM)).astype(np.float32)

    def step():
        options = {
            "sampler": carls.samplers.frequency(shared=bool(random.integers(2))),
            "similarity": ["dot", "cosine"][random.integers(2)],
        }
        train(table, lambda: table.sampled_softmax_loss(keys, rows, 6, **options))
        if table.auto_apply:
            table.flush()
        elif random.random() < 0.6:
            table.apply_gradients(0.7)

    writes = [
        (6, step),
        (2, lambda: table.add(keys)),
        (2, lambda: table.assign(keys, rows, counts=random.integers(9, size=len(keys)))),
        (4, lambda: table.remove(keys)),
        (1, lambda: table.remove(table.to_tensors()[0][-3:])),
        (2, lambda: table.tag(keys, f"tag {random.integers(3)}")),
        (1, lambda: table.untag(keys)),
        (1, lambda: table.set_clock(int(table.clock) + 2)),
        (0.5, lambda: table.set_learning_rate(random.uniform(0.01, 0.1))),
        (0.2, lambda: table.scale_counts(0.9)),
        (0.03, lambda: table.prune(1)),
    ]
    weights = np.array([weight for weight, _ in writes])
    writes[random.choice(len(writes), p=weights / weights.sum())][1]()
