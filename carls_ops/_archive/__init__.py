"""Versions of tables in a directory, each of which holds only what has changed."""

from carls_ops._archive.archive import Archive

__all__ = ["Archive"]
