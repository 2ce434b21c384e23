"""A table in shards, one on each `ps` task. TensorFlow carries all that passes between tasks.

Each shard is a table of its own, with its own waiting step. `ShardedBackend` builds the results of
one table from their parts.
"""
