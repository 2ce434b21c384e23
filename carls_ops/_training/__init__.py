"""Decides which tables a gradient trains, and steps them with a Keras optimizer."""
