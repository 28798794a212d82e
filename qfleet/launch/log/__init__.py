"""Learning from a log: the engine, its plan, and the choice of the kept policy."""
