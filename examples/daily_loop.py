"""A recommender's week: a trainer saves each day, a reader follows, and a bad day is rolled back.

The data is made up. Each user chooses among the items of one group, and each day the oldest item of
every group gives way to a new one. Run it again on the same directory, and it resumes.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import carls_ops as carls

GROUPS = 100
USERS = 10 * GROUPS
ON_SALE = K = 5
DAYS_KEPT = 2
BAD_DAY = 4
STEPS_A_DAY = 60
BATCH = 512

Tables = dict[str, carls.Table]


def new_tables() -> Tables:
    return {name: carls.Table(32, name=name, key_dtype="int64") for name in ("users", "items")}


def choices(random: np.random.Generator, users: np.ndarray, day: int) -> np.ndarray:
    return users % GROUPS + GROUPS * (day + random.integers(ON_SALE, size=len(users)))


def recall(tables: Tables, day: int) -> float:
    users = np.arange(USERS)
    found = tables["items"].top_k(tables["users"].lookup(users, training=False), K).keys.numpy()
    return (found == choices(np.random.default_rng(0), users, day)[:, None]).any(1).mean()


class Trainer:
    def __init__(self, directory: Path) -> None:
        self.tables = new_tables()
        self.archive = carls.Archive(directory)
        if self.archive.versions():
            print(f"resumed from version {self.archive.restore(self.tables)}")

    @tf.function
    def step(self, user: tf.Tensor, item: tf.Tensor) -> None:
        users, items = self.tables["users"], self.tables["items"]
        with tf.GradientTape() as tape:
            loss = items.sampled_softmax_loss(item, users.lookup(user), 256)
        tape.gradient(loss, items.trainable_variables)

    def work(self, day: int) -> int:
        """Trains on a day's events, forgets what is gone, and returns the saved version."""
        for table in self.tables.values():
            table.set_clock(day)
        random = np.random.default_rng(day)
        for _ in range(STEPS_A_DAY):
            users = random.integers(USERS, size=BATCH)
            # On the bad day, the log has the wrong user for every event.
            self.step(users, choices(random, users + (day == BAD_DAY), day))
        for table in self.tables.values():
            table.expire(before=day - DAYS_KEPT + 1)
            table.scale_counts(0.5)
        return self.archive.save(self.tables)

    def roll_back(self, version: int, day: int) -> int:
        """Followers take the latest version, so the good state is saved as a new one."""
        self.archive.restore(self.tables, version)
        for table in self.tables.values():
            table.set_clock(day)
        return self.archive.save(self.tables)


def run(directory: Path, days: int) -> None:
    trainer, served = Trainer(directory), new_tables()
    first = int(trainer.tables["items"].clock) + 1

    def report(day: int, version: int) -> float:
        while any(served[name].step != table.step for name, table in trainer.tables.items()):
            time.sleep(0.01)
        found = recall(served, day)
        print(f"day {day}, version {version}: {len(served['items'])} items, recall@{K} {found:.2f}")
        return found

    # A real reader is another process, which needs nothing but the directory.
    with carls.Archive(directory).follow(served, every=0.05):
        for day in range(first, first + days):
            version = trainer.work(day)
            if report(day, version) < 0.5 and version > 1:
                print(f"rolling back to version {version - 1}")
                report(day, trainer.roll_back(version - 1, day))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?", help="by default a temporary one")
    parser.add_argument("--days", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        run(arguments.directory or Path(temporary), arguments.days)


if __name__ == "__main__":
    main()
