"""What a model uses beside its tables: counters, features, evaluation and the export."""
