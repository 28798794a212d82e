"""Pickles the user's objects for another process."""

from typing import Any

import cloudpickle

from qfleet.errors import InputError


def pickled(job: Any, settings: str, remedy: str = "") -> bytes:
    """The job as bytes, or an error that blames `settings` and offers `remedy` as a second way."""
    try:
        return bytes(cloudpickle.dumps(job))
    except Exception as error:
        advice = "Put it in a module, and name it as module:callable"
        if remedy:
            advice += f", or {remedy}"
        raise InputError(
            f"{settings} cannot be sent to another process ({error}). {advice}."
        ) from None
