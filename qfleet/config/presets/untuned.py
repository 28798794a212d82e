"""TEMPORARY"""

from typing import Any

from qfleet.config import resolve


def pace_for(steps: int, capacity: int) -> dict[str, Any]:
    return resolve.pace_for(steps)
