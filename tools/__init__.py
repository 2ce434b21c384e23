"""What builds carls-ops, and checks the builds."""
