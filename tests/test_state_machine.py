"""Random programs against a dictionary."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from support import plain_table, rows_of, train

import carls_ops as carls

INITIAL = (1, -2)
KEY = st.sampled_from(
    [b"", b"\0", b"a", b"b", b"c", b"d", b"e", b"long" * 4, b"long" * 9]
) | st.binary(max_size=20)
KEYS = st.lists(KEY, max_size=12)
# Small integers keep the arithmetic exact.
ROW = st.tuples(st.integers(-9, 9), st.integers(-9, 9))
PAIRS = st.lists(st.tuples(KEY, ROW), min_size=1, max_size=12)


class TableAgainstDictionary(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.table = plain_table(initializer=carls.initializers.constant(INITIAL), seed=0)
        self.rows, self.counts = {}, {}
        self.steps = 0
        self.ordered = "shard_rows" not in self.table.stats()

    @rule(keys=KEYS)
    def add(self, keys):
        self.table.add(keys)
        for key in filter(None, keys):
            self.rows.setdefault(key, list(INITIAL))

    @rule(pairs=PAIRS)
    def assign(self, pairs):
        self.table.assign(*map(list, zip(*pairs, strict=True)))
        self.rows.update((key, list(row)) for key, row in pairs if key)

    @rule(keys=KEYS)
    def remove(self, keys):
        self.table.remove(keys)
        for key in keys:
            self.counts.pop(key, None)
            self.ordered &= self.rows.pop(key, None) is None

    @rule(pairs=PAIRS, counted=st.booleans())
    def step(self, pairs, counted):
        keys, gradients = map(list, zip(*pairs, strict=True))
        train(self.table, lambda: self.table.lookup(keys, count=counted) * np.float32(gradients))
        self.steps += 1
        for key, gradient in pairs:
            if key and (counted or key in self.rows):
                self.rows[key] = np.subtract(self.rows.get(key, INITIAL), gradient).tolist()
                self.counts[key] = self.counts.get(key, 0) + counted

    @rule(keys=KEYS)
    def read(self, keys):
        expected = [self.rows.get(key, list(INITIAL)) if key else [0, 0] for key in keys]
        assert self.table.lookup(keys).numpy().tolist() == expected
        assert self.table.contains(keys).numpy().tolist() == [key in self.rows for key in keys]
        assert self.table.counts(keys).numpy().tolist() == [self.counts.get(key, 0) for key in keys]

    @rule(query=ROW, k=st.integers(1, 8), exclude=KEYS, allow=st.none() | KEYS)
    def search(self, query, k, exclude, allow):
        eligible = set(self.rows if allow is None else allow) & set(self.rows) - set(exclude)
        ranked = sorted(eligible, key=lambda key: (-np.dot(query, self.rows[key]), key))
        found = self.table.top_k(query, k, exclude=exclude, allow=allow).keys
        assert found.numpy().tolist() == (ranked + [b""] * k)[:k]

    @rule()
    def sample(self):
        slots = self.table.sampled_logits(b"positive" * 3, [0, 0], 6)
        weights = {key: (self.counts.get(key, 0) + 1) ** 0.75 for key in self.rows}
        expected = [
            5 * weights[key] / sum(weights.values()) if weights else 1
            for key in slots.keys.numpy()[1:]
        ]
        np.testing.assert_allclose(np.exp(slots.log_expected_counts[1:]), expected, rtol=1e-5)

    @invariant()
    def holds_the_same(self):
        assert rows_of(self.table) == self.rows
        assert not self.ordered or list(rows_of(self.table)) == list(self.rows)
        assert (len(self.table), self.table.step) == (len(self.rows), self.steps)


def test_a_table_behaves_as_a_dictionary(store, request):
    # The other stores run the same kernels, and each of their calls costs more.
    examples = 80 if store == "local" or request.config.getoption("--every-case") else 20
    options = settings(
        max_examples=examples,
        stateful_step_count=40,
        deadline=None,
        derandomize=True,
        database=None,
    )
    run_state_machine_as_test(TableAgainstDictionary, settings=options)
