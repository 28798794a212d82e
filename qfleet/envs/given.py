# ruff: noqa
from qfleet.envs.make import borrow_vector as with_any_vector  # noqa: F401  # MOVED
