"""Pickles the user's objects for another process."""

from typing import Any

import cloudpickle

from qfleet.errors import InputError


def pickled(job: Any, settings: str, remedy: str = "") -> bytes:
    """`settings` names those that may be to blame, and `remedy` is one more that they have."""
    try:
        return bytes(cloudpickle.dumps(job))
    except Exception as error:
        raise InputError(
            f"{settings} cannot be sent to another process ({error}). Put it in a module, and "
            f"name it as module:callable{remedy and f', or {remedy}'}."
        ) from None
