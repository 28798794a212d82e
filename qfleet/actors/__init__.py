"""The roles that step environments: actors and the evaluator."""
