"""Collaborative filtering, under the protocol of the LightGCN and SimpleX papers.

A user's query mixes a row of their own with the mean of their items. All items are ranked but the
user's training ones. The papers' Gowalla files are in github.com/kuandeng/LightGCN.
"""

import argparse
from pathlib import Path

import fitting
import item_lists
import keras
import numpy as np
import tensorflow as tf

import carls_ops as carls

DIM = 64
K = 20
EPOCHS = 90
NEGATIVES = 6144
SAMPLER = carls.samplers.frequency(0.5)
TEMPERATURE = 0.1
LEARNING_RATE = 0.2
# Under a cosine, rows that grow turn ever more slowly. The decay keeps them short.
WEIGHT_DECAY = 0.1
HISTORY_SHARE = 0.7
# A cosine cannot say that an item is popular. Validation chooses the power of its count that does.
POPULARITY_POWERS = (0, 0.02, 0.04, 0.07)
VALIDATION_USERS = 3000


def new_table(name: str) -> carls.Table:
    optimizer = carls.optimizers.adagrad(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    return carls.Table(
        DIM, name=name, optimizer=optimizer, initializer=carls.initializers.normal(stddev=0.1)
    )


class Collaborative(tf.Module):
    def __init__(self, lists: dict[str, list[str]]) -> None:
        self.users, self.items = new_table("users"), new_table("items")
        self.names, self.lists = tf.constant(list(lists)), item_lists.ragged(lists.values())

    def query(self, users: tf.Tensor, lists: tf.RaggedTensor, training: bool) -> tf.Tensor:
        own = tf.math.l2_normalize(self.users.lookup(users, training), 1)
        history = self.items.lookup(lists, training, combiner="mean", count=False)
        return (1 - HISTORY_SHARE) * own + HISTORY_SHARE * tf.math.l2_normalize(history, 1)

    def loss(self, places: tf.Tensor) -> tf.Tensor:
        """An example is a user with all their items, so one set of scores serves them all."""
        lists = tf.gather(self.lists, places)
        losses = self.items.sampled_softmax_loss(
            lists,
            self.query(tf.gather(self.names, places), lists, True),
            NEGATIVES + tf.reduce_max(lists.row_lengths()),
            sampler=SAMPLER,
            reduction="none",
            similarity="cosine",
            temperature=TEMPERATURE,
        )
        # Between weighing each user alike and each event alike.
        return tf.reduce_mean(losses * tf.sqrt(tf.cast(lists.row_lengths(), tf.float32)))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64), tf.TensorSpec([])])
    def train_step(self, places: tf.Tensor, rate: tf.Tensor) -> None:
        for table in (self.users, self.items):
            table.set_learning_rate(LEARNING_RATE * rate)
        with tf.GradientTape() as tape:
            loss = self.loss(places)
        tape.gradient(loss, self.items.trainable_variables)  # Trains both tables.

    def evaluate(
        self, known: dict[str, list[str]], wanted: dict[str, list[str]], power: float
    ) -> dict[str, float]:
        keys, rows = self.items.to_tensors()
        counts, index = self.items.counts(keys), carls.Table(DIM, name="index")
        lengths = tf.cast(counts, tf.float32)[:, None] ** power
        index.assign(keys, tf.math.l2_normalize(rows, 1) * lengths, counts=counts)
        seen = item_lists.ragged(known.get(user, []) for user in wanted)
        queries = self.query(tf.constant(list(wanted)), seen, False)
        return carls.evaluate(index, queries, item_lists.ragged(wanted.values()), k=K, exclude=seen)


def split(lists: dict[str, list[str]]) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Holds a tenth of some users' items out for validation."""
    train = {user: list(dict.fromkeys(own)) for user, own in lists.items() if own}
    users = [user for user, own in train.items() if len(own) > 1]
    if not users:
        raise ValueError("no user has two items to train on, so none can be held out")
    validation = {}
    for place in np.random.permutation(len(users))[: min(VALIDATION_USERS, len(users) // 4 + 1)]:
        own = train[users[place]]
        np.random.shuffle(own)
        validation[users[place]] = [own.pop() for _ in range(max(len(own) // 10, 1))]
    return train, validation


def run(
    known: dict[str, list[str]],
    test: dict[str, list[str]],
    epochs: int = EPOCHS,
    kind: type[Collaborative] = Collaborative,
) -> dict[str, float]:
    """Returns the test figures, and the seconds that training took."""
    train, validation = split(known)
    model = kind(train)

    def validate() -> tuple[float, float]:
        return max(
            (model.evaluate(train, validation, power)[f"ndcg_at_{K}"], power)
            for power in POPULARITY_POWERS
        )

    seconds = fitting.fit(model, len(train), epochs, lambda: validate()[0])
    return {**model.evaluate(known, test, validate()[1]), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="lines of `user item item ...`, plain or gzipped")
    parser.add_argument("test", type=Path, help="the same, with the items to find")
    parser.add_argument("--epochs", type=fitting.positive, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    keras.utils.set_random_seed(args.seed)
    try:
        known, test = item_lists.read(args.train), item_lists.read(args.test)
        if strangers := [user for user in test if not known.get(user)]:
            print(f"{len(strangers):,} test users have no training item, such as {strangers[0]!r}")
        figures = run(known, test, args.epochs)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    fitting.report(figures, K)


if __name__ == "__main__":
    main()
