"""A run: its plan, its directory, and the `Run` that keeps that directory up to date."""
