"""Where a table's rows are: in one piece, in shards, or copied into an export."""
