"""The learner, and the coordinator that sits beside it."""
