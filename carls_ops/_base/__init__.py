"""What knows nothing of tables: the compiled ops, errors, strategies and results."""
