"""A run: its plan, the learner's role, and the directory that records it."""
