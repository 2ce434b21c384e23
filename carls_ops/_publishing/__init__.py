"""Turns what a model has beside its tables into the parts of an archive's version."""
