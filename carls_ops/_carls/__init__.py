"""What CARLS's functions share: the tables by name, and the lookup that adds keys."""
