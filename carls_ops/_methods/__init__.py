"""The methods of `Table`, one group to a module."""
