"""Steps a role whose calls to other processes may never return."""

import threading
from collections.abc import Callable
from typing import Any

POLL_SECONDS = 0.25
_SECONDS_TO_END_A_STEP = 3


def repeat(
    step: Callable[[float], Any],
    should_stop: Callable[[], bool],
    is_done: Callable[[], bool] = bool,
) -> None:
    """Steps in another thread, so that this one can always give up on it."""
    errors: list[Exception] = []
    stop = threading.Event()

    def work() -> None:
        try:
            while not (stop.is_set() or is_done()):
                step(POLL_SECONDS)
        except Exception as error:
            errors.append(error)

    worker = threading.Thread(target=work, name="role", daemon=True)
    worker.start()
    while worker.is_alive() and not should_stop():
        worker.join(POLL_SECONDS)
    stop.set()
    if errors and not should_stop():
        raise errors[0]
    worker.join(_SECONDS_TO_END_A_STEP)
