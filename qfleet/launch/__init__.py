"""The engines, which carry out a run, with the planner and the learner's role that they share."""
