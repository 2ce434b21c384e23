"""Converts and checks what users pass: configs, keys, numbers, bags and filters."""
