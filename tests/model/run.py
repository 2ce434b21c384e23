"""Takes random actions on a real table and on a `NumpyTable`, and compares the two."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support import train

import carls_lite
import carls_ops as carls
from model import numpy_features, numpy_losses, numpy_search
from model.clients import Client, Twin
from model.numpy_table import PADDING, TAGS, Gradient, NumpyTable, float32
from model.rounded import Rounded
from model.scenarios import Data, Keys

ACTIONS = {}
RECALL = 0.8
OF_SEARCH = ("index_bytes", "search_recall")


def action(weight):
    """Makes a method one of a run's actions, taken in proportion to `weight`."""

    def register(method):
        ACTIONS[method] = weight
        return method

    return register


def state_of(table, on_disk):
    """On a disk, the bytes in use depend on what is cached."""
    left_out = OF_SEARCH + ("bytes",) * on_disk
    keys, values = table.to_tensors()
    return {
        "keys": keys,
        "values": values.numpy(),
        **({"biases": table.biases(keys).numpy()[:, None]} if table.config.bias else {}),
        "counts": table.counts(keys).numpy(),
        "last_seen": table.last_seen(keys).numpy(),
        **{name: table.slot(name, keys).numpy() for name in table.slot_names},
        **{name: value for name, value in table.stats().items() if name not in left_out},
    }


class Run:
    """Holds three tables, each as a list of its clients, and the model.

    `tested` takes every action. `twin` shows its draws. `unbroken`, if there is one, is the table
    that `tested` was resumed from: it is trained alike, but spared the searches.
    """

    def __init__(self, scenario, server, directory):
        self.scenario, self.server, self.directory = scenario, server, directory
        self.address = server.address if server else ""
        self.data, self.keys = Data(scenario), Keys(scenario)
        self.names = (f"table_{number}" for number in itertools.count())
        self.tested = self.new_clients(Client, scenario.seed)
        self.twin = self.new_clients(Twin, scenario.seed)
        self.unbroken = []
        self.client = self.passes = 0
        self.log = []
        self.recalls = []  # What share of the best keys each approximate search found.
        self.archive = carls.Archive(f"{directory}/archive", keep=2)
        self.lite = None  # It follows the archive.
        self.last_save = None  # What to restore from, and the model as it was then.
        self.before_step = None  # The model before a clipped step that is yet to be compared.
        self.under_way = []  # The model's gradients, between a forward and a backward pass.
        self.keys_in_play = np.array([PADDING])

        every_key = np.append(np.arange(scenario.key_count), PADDING)
        initial_values = self.table.lookup(self.keys.tensor(every_key), training=True).numpy()
        self.model = NumpyTable(scenario, initial_values, self.shards_of(every_key))
        if scenario.prefilled:
            self.write("add", every_key)

    def new_clients(self, kind, seed):
        options = {"name": next(self.names), "seed": seed, "service_address": self.address}
        if not self.server:
            options |= self.disk_options()
        return [
            kind(self.scenario, self.scenario.table(**options), self.keys)
            for _ in range(self.scenario.clients)
        ]

    def disk_options(self):
        options = {"directory": f"{self.directory}/rows", "max_memory": self.scenario.max_memory}
        return options if self.scenario.on_disk else {}

    def shards_of(self, keys):
        shards = np.zeros(len(keys), int)
        if self.scenario.shards > 1:
            for shard, places in enumerate(self.table._backend._route(self.keys.tensor(keys))[1]):
                shards[places.numpy()] = shard
        return shards

    @property
    def table(self):
        return self.tested[self.client].table

    @property
    def clients(self):
        """The acting client of each table."""
        tables = self.tested, self.twin, self.unbroken
        return [clients[self.client] for clients in tables if clients]

    @contextlib.contextmanager
    def acting(self, client):
        before = self.client
        self.hand_over(client)
        yield
        self.hand_over(before)

    def hand_over(self, client):
        """The next client sees this one's step."""
        if self.scenario.auto_apply and self.model.waiting[self.client]:
            self.compare()
        self.client = client

    def play(self, passes):
        shares = np.array(list(ACTIONS.values())) / sum(ACTIONS.values())
        while self.passes < passes:
            if self.data.chance(0.2):
                self.hand_over(self.data.choice(range(self.scenario.clients)))
            self.take(self.data.rng.choice(list(ACTIONS), p=shares))
            if self.scenario.is_large and self.data.chance(0.5):
                self.take(Run.search_approximately)
        self.apply_gradients()
        self.settle()
        if self.scenario.is_large:
            assert np.mean(self.recalls) > RECALL - 0.02, "Searches find less than their recall."

    def take(self, method):
        self.log.append(f"{method.__name__} by client {self.client}")
        method(self)

    # Comparing

    def expect_step(self):
        """Under `auto_apply`, the table has taken the step that the model has yet to."""
        if self.scenario.auto_apply and self.model.waiting[self.client]:
            self.step_model()

    def step_model(self, scale=1.0):
        if self.scenario.clip_norm:
            self.before_step = copy.deepcopy(self.model)
        self.model.apply_gradients(self.client, scale)

    def compare(self):
        """Rows that no step has touched carry no error, so they must be equal bit for bit."""
        self.expect_step()
        model, state = self.model, state_of(self.table, self.scenario.on_disk)
        order = self.keys.numbers(state["keys"])
        model.follow(order)
        biases = {"biases": model.as_rows.values} if model.as_rows else {}
        for name, array in {"values": model.values, **biases, **model.slots}.items():
            array[order].check(state[name], name)
            array[order] = state[name]
        assert np.array_equal(state["values"], self.scenario.rounded(state["values"]))
        Rounded(model.counts[order]).check(state["counts"], "counts")
        Rounded(model.seen[order]).check(state["last_seen"], "last_seen")
        for name, value in model.stats().items():
            assert state[name] == value, f"stats()[{name!r}] is {state[name]}, not {value}."
        if self.before_step:
            self.check_clip_norm(self.before_step)
            self.before_step = None

    def check_clip_norm(self, before):
        bound = self.scenario.clip_norm
        for shard in self.model.shards():
            norm = before.norm_of_step_to(self.model, np.flatnonzero(shard & self.model.stored))
            # The margin is for the table's own float32 sum of squares.
            assert norm.value - norm.error <= bound * (1 + 1e-5), f"A step's norm is {norm.value}."

    def settle(self):
        """Applies the other clients' gradients, which no save holds, and ends an unbroken run."""
        for other in set(range(self.scenario.clients)) - {self.client}:
            with self.acting(other):
                self.apply_gradients()
        self.compare()
        if self.unbroken:
            unbroken = state_of(self.unbroken[self.client].table, self.scenario.on_disk)
            for name, value in state_of(self.table, self.scenario.on_disk).items():
                assert np.array_equal(value, unbroken[name]), f"A resumed run has other {name}."
            self.unbroken = []

    # Training

    @action(60)
    def train(self):
        self.run_pass(traced=self.scenario.traced)

    @action(8)
    def train_with_a_write_between_the_passes(self):
        def write():
            for _ in range(self.data.choice([1, 2])):
                with self.acting(self.data.choice(range(self.scenario.clients))):
                    self.take(self.data.choice([Run.remove, Run.remove, Run.add, Run.assign]))

        self.run_pass(between=write)

    @action(4)
    def train_on_the_exact_loss(self):
        """Twins take the same call, so they keep the same rows and draws."""
        self.tame_rows()
        self.compare()
        batch, options = self.data.batch(), self.scenario
        reduction = self.data.choice(["sum", "none"])
        weights = self.data.floats(len(batch.inputs) if reduction == "none" else 1)
        expected = numpy_losses.exact_softmax_loss(
            self.model, batch.positives, batch.inputs, weights
        )
        for client in reversed(self.clients):
            loss, to_inputs = client.exact_pass(batch, reduction, weights)
        (expected.result if reduction == "none" else expected.result.sum()).check(
            loss, "exact loss"
        )
        expected.to_inputs.check(to_inputs, "the inputs' gradient")
        self.model.waiting[self.client].append(expected.to_rows)
        if not options.auto_apply:
            self.apply_gradients()

    @action(3)
    def train_on_the_hardest(self):
        """A copy of the table shows the draw, which leaves those keys out as it does positives."""
        self.tame_rows()
        self.compare()
        if self.scenario.bias and self.model.temperature != self.scenario.temperature:
            return  # A search would not show them yet.
        count = self.data.choice([1, 3])
        slots = self.scenario.num_samples + count
        options = dataclasses.replace(
            self.scenario, objective="softmax", reduction="none", lookups=(), positives="padded"
        )
        batch, model = self.data.batch(options), copy.copy(self.model)
        model.scenario = options = dataclasses.replace(options, num_samples=slots)

        hardest = self.search_for(batch.inputs, count, options.similarity, batch.positives)
        # Rounding would decide whether such a positive counts as one of them.
        margins = numpy_losses.margins_to_the_hardest(model, batch.positives, batch.inputs, hardest)
        close = (abs(margins.value) <= margins.error) & (batch.positives != PADDING)
        batch.positives[close.any(-1) & (hardest[:, 0] != PADDING)] = PADDING
        hardest[(batch.positives == PADDING).all(-1)] = PADDING

        shown = Twin(options, self.new_clients(Client, 0)[0].table, self.keys)
        shown.table.restore(self.table.snapshot())
        both = np.concatenate([batch.positives, hardest], 1)
        draw = shown.draw(shown.forward(batch._replace(positives=both))[0])
        numpy_losses.check_draw(model, both, draw)
        draw = numpy_losses.with_hardest(model, batch.inputs, hardest, draw)
        loss = numpy_losses.sampled_loss(model, batch.positives, batch.inputs, draw, batch.weights)
        for client in reversed(self.clients):
            miner = Client(options, client.table, self.keys, hardest=count)
            outputs, gradients = miner.eager_pass(batch)
        loss.result.check(outputs["result"], "the loss with the hardest")
        loss.to_inputs.check(gradients[0], "the inputs' gradient")
        self.model.waiting[self.client].append(loss.to_rows)
        self.passes += 1

    @action(4)
    def train_on_features(self):
        if not self.keys.made.size:
            return
        self.compare()
        data, size = self.data, self.data.choice([1, 6])
        weights = 0.5 + abs(data.floats(size, data.choice([1, 4])))
        inputs, reads = numpy_features.drawn(data, self.keys, weights)
        pulls, concatenate = data.vectors(size, len(reads)).astype(np.float32), data.chance(0.5)
        for client in reversed(self.clients):
            rows = client.feature_pass(inputs, reads, concatenate, pulls.reshape(size, -1))
        rows = np.reshape(rows, pulls.shape)
        for place, (name, (options, keys)) in enumerate(reads.items()):
            combiner, weighted = options.get("combiner", "sum"), options.get("weights")
            shares = numpy_losses.shares(keys, combiner, weights if weighted else 1)
            (shares * self.model.lookup(keys)).sum(1).check(rows[:, place], f"feature {name}")
            gradient = Gradient.of_lookup(keys, shares * pulls[:, place, None], count=True)
            self.model.waiting[self.client].append(gradient)
        self.passes += 1

    @action(3)
    def run_frozen(self):
        with contextlib.ExitStack() as blocks:
            for client in self.clients:
                blocks.enter_context(client.table.frozen())
            self.run_pass(traced=self.scenario.traced, frozen=True)

    @action(3)
    def explain(self):
        """Asks for the inputs' gradient alone."""
        self.run_pass(asks_for_table=False)

    def run_pass(self, traced=False, frozen=False, asks_for_table=True, between=lambda: None):
        self.tame_rows()
        batch, clients = self.data.batch(), self.clients
        self.passes += 1
        if traced:
            self.compare()
            outputs, gradients = zip(*(c.traced_pass(batch) for c in clients), strict=True)
        else:
            self.expect_step()
            outputs, backwards = zip(*(c.forward(batch) for c in clients), strict=True)
            self.compare()  # A forward pass changes nothing.
        loss = self.check_forward(batch, outputs[0], clients[1].draw(outputs[1]))

        self.under_way = [loss.to_rows, *numpy_losses.lookup_gradients(self.model, batch, loss)]
        self.keys_in_play = np.concatenate([[PADDING], *(g.keys for g in self.under_way)])
        if not traced:
            between()
            gradients = [backward(asks_for_table) for backward in backwards]
        loss.to_inputs.check(gradients[0][0], "the inputs' gradient")
        loss.to_temperature.check(gradients[0][1], "the temperature's gradient")
        if asks_for_table and not frozen:
            self.model.waiting[self.client] += self.under_way
        self.under_way = []

        if self.unbroken:
            same = np.array_equal(outputs[0]["result"], outputs[2]["result"])
            assert same, "A resumed run has another loss."
        if not self.scenario.auto_apply and self.data.chance(0.5):
            self.take(Run.apply_gradients)

    def check_forward(self, batch, outputs, draw):
        """Returns the model's loss."""
        for lookup, keys, pull, rows in zip(
            self.scenario.lookups, batch.keys, batch.pulls, outputs["rows"], strict=True
        ):
            expected = Rounded(self.model.lookup(keys, lookup.training))
            if self.scenario.pools(lookup):
                expected = (expected * numpy_losses.pool_shares(self.scenario, keys, pull)).sum(1)
            expected.check(rows, "lookup")
        numpy_losses.check_draw(self.model, batch.positives, draw)
        query = outputs["query"].numpy()
        loss = numpy_losses.sampled_loss(self.model, batch.positives, query, draw, batch.weights)
        loss.result.check(outputs["result"], self.scenario.objective)
        return loss

    def tame_rows(self):
        """Random targets can drive rows towards float32's limits, where no comparison is tight."""
        self.expect_step()
        sizes = abs(self.model.values.value).max(-1)
        # The gradient of a small row's cosine would overflow float16.
        least = 1e-2 if self.scenario.dtype == "float16" else 1e-6
        wild = np.flatnonzero(self.model.stored & (sizes > 0) & ((sizes < least) | (sizes > 8)))
        if wild.size:
            self.write("assign", wild, self.data.vectors(len(wild)))

    @action(2)
    def fail_on_a_gradient_that_is_not_finite(self):
        self.compare()
        self.run_poisoned_pass(self.scenario.traced)
        self.model.waiting[self.client] = []
        self.compare()

    @action(0.5)
    def fail_in_another_thread(self):
        """What this thread has accumulated stays, but not what it has restored."""
        if any(gradient.restored for gradient in self.model.waiting[self.client]):
            self.settle()
        self.compare()
        self.model.waiting[self.client] = [
            gradient for gradient in self.model.waiting[self.client] if not gradient.restored
        ]
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.run_poisoned_pass, traced=False).result()
        self.compare()

    def run_poisoned_pass(self, traced):
        batch = self.data.poisoned_batch()
        for client in self.clients:
            run = client.traced_pass if traced else client.eager_pass
            with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
                run(batch)

    @action(1)
    def overflow(self):
        """The discarded step must leave no row, count or early count behind."""
        if self.scenario.clip_norm or self.scenario.shards > 1:
            return  # Clipping may save the step, and the other shards would take theirs.
        self.compare()
        repeated = np.repeat(self.data.keys(1, padding=0), self.scenario.min_count + 1)
        keys = self.keys.tensor(np.append(repeated, self.some_keys()))
        for table in (client.table for client in self.clients):
            step = functools.partial(train, table, lambda table=table: 3e38 * table.lookup(keys))
            if not table.auto_apply:
                step()
            with pytest.raises(tf.errors.InvalidArgumentError, match="overflow"):
                step() if table.auto_apply else table.apply_gradients()
        self.model.waiting[self.client] = []
        self.compare()

    @action(1)
    def train_beside_a_huge_gradient_that_is_dropped(self):
        self.apply_gradients()
        keys = self.some_keys()
        upstream = self.data.vectors(len(keys))
        upstream[~self.model.stored[keys]] *= 1e25
        for table in (client.table for client in self.clients):
            train(table, lambda t=table: upstream * t.lookup(self.keys.tensor(keys), count=False))
        self.model.waiting[self.client] = [Gradient.of_lookup(keys, Rounded(upstream), count=False)]
        self.apply_gradients()

    @action(2)
    def apply_gradients(self):
        if self.scenario.auto_apply:
            self.table.flush()
        else:
            self.model.gradient_norm(self.client).check(self.table.gradient_norm(), "gradient_norm")
            scale = self.data.choice([1.0, 1.0, 1 / 3, 4.0, -0.5, 0.0])
            self.step_model(scale)
            for client in self.clients:
                client.table.apply_gradients(scale)
        self.compare()

    @action(1)
    def set_learning_rate(self):
        self.expect_step()
        rate = self.scenario.learning_rate * self.data.choice([0.1, 0.5, 2])
        Rounded(self.model.learning_rate).check(self.table.learning_rate, "learning_rate")
        self.model.learning_rate = float32(rate)
        for client in self.clients:
            client.table.set_learning_rate(rate)
        self.compare()

    # Writing

    def some_keys(self):
        """Half are the last pass's, whose gradients may still be on their way."""
        count = self.data.choice([1, 2, 4, 4, 1 + self.scenario.key_count // 8])
        return np.append(self.data.keys(count), self.data.rng.choice(self.keys_in_play, count))

    def write(self, method, keys, *arguments, **keywords):
        if self.scenario.max_size:
            self.compare()  # The model must learn what a waiting step evicts.
        self.expect_step()
        self.before_step = None  # The write would count towards the step's norm.
        answers = [
            getattr(client.table, method)(self.keys.tensor(keys), *arguments, **keywords)
            for client in self.clients
        ]
        if method == "remove":
            keywords["under_way"] = self.under_way
        assert answers[0] == getattr(self.model, method)(keys, *arguments, **keywords)
        self.compare()

    @action(3)
    def add(self):
        self.write("add", self.some_keys())

    @action(3)
    def assign(self):
        keys = self.some_keys()
        counts = self.data.rng.integers(0, 1000, len(keys)) if self.data.chance(0.4) else None
        slots = {
            name: 0.01 + abs(self.data.floats(len(keys), slot.value.shape[1]))
            for name, slot in self.model.slots.items()
            if self.data.chance(0.3)
        }
        if self.scenario.dtype == "float16" and len(slots) < len(self.model.slots):
            slots = {}  # An m over a v of zero is a true overflow.
        options = {"counts": counts, "slots": slots or None}
        if self.scenario.bias and self.data.chance(0.5):
            options["biases"] = self.data.floats(len(keys))
        self.write("assign", keys, self.data.vectors(len(keys)), **options)

    @action(3)
    def tag(self):
        keys = self.some_keys()
        self.write("tag", keys, self.data.rng.choice(TAGS, len(keys)))

    @action(1)
    def untag(self):
        keys = self.some_keys()
        self.write("untag", keys, self.data.choice([None, self.data.rng.choice(TAGS, len(keys))]))

    @action(4)
    def remove(self):
        everything = self.data.chance(0.03)
        self.write("remove", np.arange(self.scenario.key_count) if everything else self.some_keys())

    # Time

    def tell_all(self, method, argument):
        self.compare()
        answers = [getattr(client.table, method)(argument) for client in self.clients]
        return answers[0]

    @action(0.5)
    def set_clock(self):
        value = (self.model.clock or 0) + self.data.choice([0, 1, 30])
        self.tell_all("set_clock", value)
        self.model.set_clock(value)
        self.compare()
        assert self.table.clock == value

    @action(0.5)
    def scale_counts(self):
        self.tell_all("scale_counts", factor := self.data.choice([0, 0.5, 1.25]))
        self.model.scale_counts(factor)
        self.compare()

    @action(1)
    def expire_or_prune(self):
        self.compare()
        model = self.model
        method, values = self.data.choice([("expire", model.seen), ("prune", model.counts)])
        least = int(np.quantile(values[model.stored], 0.2)) + 1 if model.stored.any() else 1
        with pytest.raises(tf.errors.InvalidArgumentError, match="every row would go"):
            self.table.expire(model.now() + 2)
        doomed = np.flatnonzero(model.stored & (values < least))
        assert self.tell_all(method, least) == len(doomed)
        model.remove(doomed)
        self.compare()

    # Saving

    @action(1)
    def save_a_version(self):
        self.archive.save({"t": self.table}, replace=True)  # It may be a new table by now.
        if (number := self.archive.versions()[-1]) % 2 == 0:
            self.archive.compact()
        if number % 3 == 1:
            self.archive.label("kept")
        self.compare()
        restored = self.new_clients(Client, len(self.log))[0].table
        self.archive.restore({"t": restored})
        expected = state_of(self.table, self.scenario.on_disk)
        for name, value in state_of(restored, self.scenario.on_disk).items():
            assert np.array_equal(value, expected[name]), f"A version has other {name}."
        self.lite = self.lite or carls_lite.open(f"{self.directory}/archive", **self.disk_options())
        self.lite.refresh()
        keys, values = (part.numpy() for part in self.table.to_tensors())
        assert len(self.lite) == len(keys)
        assert np.array_equal(self.lite.lookup(keys), values)
        assert np.array_equal(self.lite.counts(keys), self.table.counts(keys))
        found, wanted = (
            own.neighbors(keys[:2], 5, similarity=None, without_tags=TAGS[-1])
            for own in (self.lite, self.table)
        )
        assert np.array_equal(found.keys, wanted.keys)
        if self.scenario.auto_apply:  # Else a light table would apply the step that waits.
            self.pass_through_a_light_table(restored, expected)

    def pass_through_a_light_table(self, restored, expected):
        options = {name: getattr(restored, name) for name in ("key_dtype", "dtype", "padding_key")}
        light = carls_lite.Table(restored.dim, bias=self.scenario.bias, **options)
        carls_lite.Archive(f"{self.directory}/archive").restore(light)
        carls_lite.Archive(path := f"{self.directory}/light", keep=1).save(light, replace=True)
        restored.remove(expected["keys"][:1])
        carls.Archive(path).restore(restored)
        found = state_of(restored, self.scenario.on_disk)
        kept = ("keys", "values", "biases", "counts", "last_seen", "step", *restored.slot_names)
        for name in set(kept) & set(expected):
            assert np.array_equal(found[name], expected[name]), f"A light table lost the {name}."

    @action(0.5)
    def save(self):
        if self.data.chance(0.5):
            source = self.table.snapshot()
        else:
            self.table.save(source := f"{self.directory}/{len(self.log)}.carls")
        self.compare()
        self.last_save = source, self.model.saved(self.client)

    @action(0.5)
    def resume_in_a_new_table(self):
        """The old table goes on as the unbroken run."""
        self.settle()
        self.save()
        self.unbroken, self.tested = self.tested, self.new_clients(Client, seed=len(self.log))
        self.table.restore(self.last_save[0])
        self.note_restored()

    @action(0.5)
    def go_back_to_the_last_save(self):
        if self.last_save:
            self.settle()
            self.restore()

    @action(0.5)
    def move_to_another_max_size(self):
        self.settle()
        self.save()
        room = self.data.choice([None, 0.05, 0.3, 1.0])
        self.scenario = dataclasses.replace(self.scenario, room=room)
        self.tested = self.new_clients(Client, seed=len(self.log))
        self.twin = self.new_clients(Twin, seed=len(self.log))
        self.restore()

    @action(1.5)
    def restart_the_server(self):
        """The clients carry on, with the gradients that they have accumulated."""
        if self.server:
            if self.scenario.auto_apply:
                self.settle()  # A server in this process would apply the waiting steps as it stops.
            self.write("add", self.some_keys())  # The log has the draws up to the last write.
            self.server.restart(killed=self.data.chance(0.6))
            self.compare()

    def restore(self):
        source, saved = self.last_save
        optimizer_state = self.data.chance(0.6)
        for client in self.clients:
            client.table.restore(source, optimizer_state=optimizer_state)
        self.model = saved.restored(self.scenario, self.client, optimizer_state)
        self.note_restored()

    def note_restored(self):
        for gradient in self.model.waiting[self.client]:
            gradient.restored = True
        self.compare()

    # Reading. Each call comes before `compare`: it must apply a waiting step, and do no more.

    @action(2)
    def look_up(self):
        keys, training = self.some_keys(), self.data.chance(0.5)
        tensor = self.keys.tensor(keys)
        rows = self.table.lookup(tensor, training)
        self.compare()
        Rounded(self.model.lookup(keys, training)).check(rows, "lookup")
        Rounded(self.model.stored[keys]).check(self.table.contains(tensor), "contains")
        Rounded(self.model.counts[keys]).check(self.table.counts(tensor), "counts")
        tags = [TAGS[own].tolist() for own in self.model.tags[keys]]
        assert self.table.tags(tensor).to_list() == tags
        common = numpy_search.most_common(self.model, self.model.stored)[:5]
        assert self.keys.numbers(self.table.most_common(5).keys).tolist() == common.tolist()

    @action(2)
    def evaluate(self):
        self.tame_rows()
        batch, options = self.data.batch(), self.scenario
        losses = self.table.softmax_loss(
            self.keys.tensor(batch.positives),
            batch.inputs,
            reduction="none",
            similarity=options.similarity,
            temperature=options.temperature,
        )
        self.compare()
        expected = numpy_losses.exact_softmax_losses(self.model, batch.positives, batch.inputs)
        expected.check(losses, "softmax_loss")

    @action(4)
    def search(self):
        data = self.data
        queries, exclude = data.vectors(3) * data.choice([1, [[1], [0], [1]]]), data.keys(3, 4)
        shapes = {"allow": [30], "deny": [9], "among": [3, 30]}
        listed = {name: data.keys(*shape) for name, shape in shapes.items() if data.chance(0.2)}
        others = {
            name: data.rng.choice(TAGS, data.choice([0, 1, 1, 2]))
            for name in ("with_tags", "with_any_tag", "without_tags")
            if data.chance(0.2)
        } | ({"fallback": None} if data.chance(0.5) else {})
        k, similarity = data.choice([1, 5, 40]), data.choice(["dot", "cosine", None, None])
        found = self.table.top_k(
            queries,
            k,
            similarity=similarity,
            exclude=self.keys.ragged(exclude),
            **{name: self.keys.tensor(keys) for name, keys in listed.items()},
            **others,
        )
        self.compare()
        keys, scores = self.keys.numbers(found.keys), found.scores.numpy()
        filters = {"exclude": exclude, **listed, **others}
        numpy_search.check_top_k(self.model, queries, similarity, filters, keys, scores)

    def search_for(self, queries, k, similarity, exclude):
        """Returns the keys, which must be the best."""
        exclusions = self.keys.tensor(exclude)
        found = self.table.top_k(
            queries, k, similarity=similarity, exclude=exclusions, fallback=None
        )
        keys, filters = self.keys.numbers(found.keys), {"exclude": exclude, "fallback": None}
        numpy_search.check_top_k(
            self.model, queries, similarity, filters, keys, found.scores.numpy()
        )
        return keys

    @action(1)
    def search_approximately(self):
        """Searches are of few kinds, since the first of each kind are answered exactly."""
        data, similarity = self.data, self.scenario.similarity
        queries, exclude = data.floats(48, self.scenario.dim), data.keys(48, 4)
        tags = {"without_tags": TAGS[:1]} if data.chance(0.3) else {}
        found = self.table.top_k(
            queries,
            10,
            similarity=similarity,
            exclude=self.keys.tensor(exclude),
            recall=RECALL,
            **tags,
        )
        self.compare()
        keys, filters = self.keys.numbers(found.keys), {"exclude": exclude, **tags}
        share = numpy_search.recall_of(
            self.model, queries, similarity, filters, keys, found.scores.numpy()
        )
        assert share == 1 or self.scenario.is_large, "A table without an index missed a key."
        self.recalls.append(share)

    @action(2)
    def sample(self):
        self.tame_rows()
        queries, exclude, options = self.data.vectors(3), self.data.keys(3, 4), self.scenario
        found = self.table.sample(
            queries,
            self.data.choice([1, 5]),
            similarity=options.similarity,
            temperature=options.temperature,
            exclude=self.keys.tensor(exclude),
        )
        self.compare()
        numpy_search.check_sample(
            self.model, queries, exclude, self.keys.numbers(found.keys), found.log_probs.numpy()
        )
