# ruff: noqa
from qfleet.logs.serving import as_rows, flattened  # noqa: F401  # MOVED
