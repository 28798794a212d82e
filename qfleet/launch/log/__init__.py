"""A run that learns from a log: its plan, its loop, and the choice of the kept policy."""
