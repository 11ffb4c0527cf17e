"""Lower bounds on robust accuracy."""
