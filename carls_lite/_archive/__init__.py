"""Versions of tables in a directory, each of which holds only what has changed.

Both packages write and read archives through this one. `shards.py` says what it asks of a table.
"""
