"""Problems in which an action picks a row, or the simulator calls the agent."""
