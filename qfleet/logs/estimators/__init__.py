"""Off-policy evaluation: a policy's expected return, estimated from a log alone.

`decisions.py` asks the policy what it would have done, `methods.py` has the estimators, and
`policy_value.py` makes one answer of them. All are linear fits: one takes a fraction of a second
and has no optimiser to tune, so it can be repeated for each resample of the log.
"""
