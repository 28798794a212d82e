"""`Plan`, which is all that a learner needs to start, wherever it runs."""

from qfleet.runs.plan import Plan

EnvPlan = Plan
