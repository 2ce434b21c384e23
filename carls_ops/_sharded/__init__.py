"""A table in shards, one on each `ps` task. TensorFlow carries all that passes between tasks.

Each shard is a table of its own, with its own waiting step. The methods of `Sharded` take the
arguments of the ops that `Single` runs, and build the same results from the shards' parts.
"""

from carls_ops._sharded import gradients  # noqa: F401 - registers them.
from carls_ops._sharded.resource import ShardedResource

__all__ = ["ShardedResource"]
