"""A run as Ray actors: the learner with its table, the evaluator, and the actors.

`host` runs the `driver`. `workers` are the Ray actors, which `service` and `link` join up.
"""
