# ruff: noqa
from qfleet.launch.ray.engine import cluster_address, require_ray  # noqa: F401  # MOVED
