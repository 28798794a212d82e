# ruff: noqa
from qfleet.learners.devices import compile_call, fused_call, jit_for  # noqa: F401  # MOVED
