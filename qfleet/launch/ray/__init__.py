"""A run as Ray actors: the learner with its table, the evaluator, and the actors.

`engine` is the caller's side, and starts `host`, which connects to Ray and runs `driver`. That
supervises the Ray actors of `processes`, of which the learner's holds the trainer of `service`.
"""
