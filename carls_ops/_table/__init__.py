"""`Table`, whose methods check and convert their arguments and leave the work to a backend."""
