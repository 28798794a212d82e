"""The roles that step environments, actors and the evaluator, and the parts that they share."""
