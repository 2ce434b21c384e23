"""Starts the `ps` and `worker` tasks of a cluster as processes on this machine.

Run as a program, this is one task, which `TF_CONFIG` describes. TensorFlow's servers authenticate
nobody and may listen on every interface, so run them only on a network that you trust.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading

import tensorflow as tf

import carls_ops  # noqa: F401 - a task needs the ops before its server starts.


def serve() -> None:
    """Runs the task that `TF_CONFIG` names, for good."""
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    server = tf.distribute.Server(
        resolver.cluster_spec(), resolver.task_type, resolver.task_id, protocol="grpc"
    )
    server.join()


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{port.getsockname()[1]}" for port in ports]


class LocalCluster:
    """The tasks end with this process."""

    def __init__(self, ps: int, workers: int) -> None:
        chief, *others = free_addresses(1 + ps + workers)
        self.addresses = {"chief": [chief], "ps": others[:ps], "worker": others[ps:]}
        self.tasks: dict[tuple[str, int], subprocess.Popen[bytes]] = {}
        for job in ("ps", "worker"):
            for index in range(len(self.addresses[job])):
                self.start(job, index)

    def tf_config(self, job: str = "chief", index: int = 0) -> str:
        task = {"type": job, "index": index}
        return json.dumps({"cluster": self.addresses, "task": task, "rpc_layer": "grpc"})

    def start(self, job: str, index: int) -> None:
        environment = {**os.environ, "TF_CONFIG": self.tf_config(job, index)}
        self.tasks[job, index] = subprocess.Popen(
            [sys.executable, __file__], env=environment, stdin=subprocess.PIPE
        )

    def kill(self, job: str, index: int) -> None:
        with self.tasks.pop((job, index)) as task:
            task.kill()

    def strategy(self) -> tf.distribute.ParameterServerStrategy:
        """Makes this process the cluster's chief."""
        os.environ["TF_CONFIG"] = self.tf_config()
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        return tf.distribute.ParameterServerStrategy(resolver)


if __name__ == "__main__":
    threading.Thread(target=serve, daemon=True).start()
    sys.stdin.read()  # Returns when the process that started this one has ended.
    os._exit(0)
