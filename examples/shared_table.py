"""Two trainers and a searcher, each a process, share live tables on a server.

The data is made up: each user keeps choosing among the items of one group. The trainers see
different users, and the searcher asks for every user's best items while they train.
"""

import argparse
import multiprocessing
import time
from multiprocessing.synchronize import Barrier

import numpy as np
import tensorflow as tf

import carls_ops as carls

GROUPS = 500
USERS = 10 * GROUPS
ITEMS_IN_GROUP = K = 10
TRAINERS = 2
BATCH = 256


def open_tables(address: str) -> tuple[carls.Table, carls.Table]:
    """Whoever comes first creates them."""
    return (
        carls.Table(32, name="users", key_dtype="int64", service_address=address),
        carls.Table(32, name="items", key_dtype="int64", service_address=address),
    )


def choices(random: np.random.Generator, users: np.ndarray) -> np.ndarray:
    return users % GROUPS * ITEMS_IN_GROUP + random.integers(ITEMS_IN_GROUP, size=len(users))


def train(address: str, ready: Barrier, number: int, steps: int) -> None:
    users, items = open_tables(address)

    @tf.function
    def step(user: tf.Tensor, item: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = items.sampled_softmax_loss(item, users.lookup(user), 256)
        tape.gradient(loss, items.trainable_variables)

    random = np.random.default_rng(number)
    ready.wait()
    for _ in range(steps):
        batch = random.choice(np.array_split(np.arange(USERS), TRAINERS)[number], BATCH)
        step(batch, choices(random, batch))


def search(address: str, ready: Barrier, all_steps: int) -> None:
    users, items = open_tables(address)
    everyone = np.arange(USERS)
    wanted = choices(np.random.default_rng(TRAINERS), everyone)

    def report() -> int:
        step = int(items.step)
        found = items.top_k(users.lookup(everyone, training=False), K).keys.numpy()
        recall = (found == wanted[:, None]).any(1).mean()
        print(f"step {step:5}: {len(items):5} items, recall@{K} {recall:.3f}", flush=True)
        return step

    report()
    ready.wait()
    while report() < all_steps:
        time.sleep(0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="for each trainer")
    steps = parser.parse_args().steps
    # TensorFlow does not survive a fork once it has run an op. These are forks of a process that
    # has only imported it, which spares each the time for that.
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["tensorflow", "keras"])
    ready = forks.Barrier(TRAINERS + 1, timeout=300)
    with carls.Server() as server:
        print(f"serving on {server.address}", flush=True)
        jobs = [(train, number, steps) for number in range(TRAINERS)] + [(search, TRAINERS * steps)]
        processes = [
            forks.Process(target=job, args=(server.address, ready, *rest), daemon=True)
            for job, *rest in jobs
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            if process.exitcode != 0:
                raise SystemExit(f"{process.name} failed with status {process.exitcode}.")


if __name__ == "__main__":
    main()
