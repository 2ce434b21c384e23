"""What a server that follows an archive has beside its tables."""
