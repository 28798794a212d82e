"""One role per command, so that a run can span hosts. Roles find each other through the learner.

There is one way to recover from anything: the node's worker process ends, and `keeper` starts
another. That also gets rid of calls that Reverb or Courier would wait on for ever.
"""
