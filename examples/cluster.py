"""Trains the next-movie model with its tables sharded over `ps` tasks.

Without `TF_CONFIG`, it starts two `ps` and two `worker` processes on this machine. With it, run
this on every host, and it plays the part that `TF_CONFIG` gives it.
"""

import argparse
import os
import tempfile
from pathlib import Path

import keras
import local_cluster
import movie_data
import next_movie
import tensorflow as tf

import carls_ops as carls


def train(
    strategy: tf.distribute.ParameterServerStrategy,
    task: movie_data.Task,
    epochs: int,
    checkpoints: str,
) -> next_movie.NextMovie:
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        model = next_movie.NextMovie("softmax", "adagrad")  # A shard of each table on each ps.
        epoch = tf.Variable(0)
    checkpoint = tf.train.Checkpoint(watched=model.watched, movies=model.movies, epoch=epoch)
    manager = tf.train.CheckpointManager(checkpoint, checkpoints, max_to_keep=2)
    if manager.restore_or_initialize():
        print(f"resuming after epoch {int(epoch)}")

    step = tf.function(lambda *batch: strategy.run(model.train_step, batch), reduce_retracing=True)
    while int(epoch) < epochs:
        # One shuffle for all workers. With one each, an epoch would miss a quarter of the events.
        for batch in movie_data.shuffled(task.train, next_movie.BATCH):
            loss = coordinator.schedule(step, batch)
        carls.join(coordinator)
        epoch.assign_add(1)
        manager.save()
        shard_rows = model.movies.stats()["shard_rows"]
        print(f"epoch {int(epoch)}: last loss {loss.fetch():.4f}, movies by shard {shard_rows}")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings_file", type=Path, help="lines of user::movie::rating::time")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoints", help="a directory that all hosts see, to resume from")
    args = parser.parse_args()
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type in ("ps", "worker"):
        local_cluster.serve()
    if "TF_CONFIG" in os.environ and not args.checkpoints:
        parser.error("under TF_CONFIG, --checkpoints must name a directory that all hosts see")

    # TensorFlow must join the cluster before it makes a tensor.
    if "TF_CONFIG" in os.environ:
        strategy = tf.distribute.ParameterServerStrategy(resolver)
    else:
        cluster = local_cluster.LocalCluster(ps=2, workers=2)
        strategy = cluster.strategy()
    keras.utils.set_random_seed(0)
    try:
        task = movie_data.make_task(movie_data.read_sequences(args.ratings_file))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as scratch:
        model = train(strategy, task, args.epochs, args.checkpoints or scratch)
    print(f"recall@{next_movie.K}: {model.recall(task):.3f}")


if __name__ == "__main__":
    main()
