"""Starts the `ps` and `worker` tasks of a cluster as processes on this machine.

Run as a program, this is one task, which `TF_CONFIG` describes. TensorFlow's servers authenticate
nobody and may listen on every interface, so run them only on a network that you trust.
"""

import json
import os
import socket
import subprocess
import sys
import threading

import tensorflow as tf

import carls_ops  # noqa: F401 - a task needs the ops before its server starts.

_reserved_ports: list[socket.socket] = []


def serve() -> None:
    """Runs the task that `TF_CONFIG` names, for good."""
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    server = tf.distribute.Server(
        resolver.cluster_spec(), resolver.task_type, resolver.task_id, protocol="grpc"
    )
    server.join()


def free_address() -> str:
    """Returns an address that a task may listen on, and that Linux will give to nobody else.

    A task takes seconds to start. If it then found its port taken, its chief would wait for ever.
    """
    port = socket.socket()
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port.bind(("127.0.0.1", 0))
    _reserved_ports.append(port)
    return f"127.0.0.1:{port.getsockname()[1]}"


class LocalCluster:
    """The tasks end with this process."""

    def __init__(self, ps: int, workers: int) -> None:
        chief, *others = (free_address() for _ in range(1 + ps + workers))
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
