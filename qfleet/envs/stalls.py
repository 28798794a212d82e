"""Says where an environment is stuck, in a process that nobody would restart."""

import contextlib
import itertools
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from qfleet.errors import notify

_LOOKS = 4  # Within the time-out.
_CALLERS = {f"qfleet.envs.{name}" for name in ("batched", "inspection", "source")}
_WATCHED_ELSEWHERE = "qfleet.envs.worker_link"


@contextlib.contextmanager
def reporting_stalls(timeout: float | None, advice: str = "") -> Iterator[None]:
    """Looks at this thread's stack from another, so that a step costs nothing more."""
    thread, closed = threading.get_ident(), threading.Event()

    def watch(seconds: float) -> None:
        last, looks, places = None, 0, set()
        while not closed.wait(seconds / _LOOKS):
            frame = sys._current_frames()[thread]
            call = _call_to_environment(frame)
            last, looks = call, looks + 1 if call and call is last else 0
            if looks == _LOOKS and (place := (frame.f_code, frame.f_lineno)) not in places:
                places.add(place)
                notify(
                    f"An environment has not answered for {seconds:g} s (see step_timeout), and "
                    f"the run waits for it.{advice} It is in:",
                    _stack(frame, call),
                )

    if timeout:
        threading.Thread(target=watch, args=[timeout], name="stalls", daemon=True).start()
    try:
        yield
    finally:
        closed.set()


def _call_to_environment(innermost: FrameType) -> FrameType | None:
    for frame, _ in traceback.walk_stack(innermost):
        if (module := frame.f_globals.get("__name__")) in (*_CALLERS, _WATCHED_ELSEWHERE):
            return frame if module in _CALLERS else None
    return None


def _stack(innermost: FrameType, call: FrameType | None) -> str:
    inside = itertools.takewhile(lambda x: x[0] is not call, traceback.walk_stack(innermost))
    return "".join(traceback.format_stack(innermost, len(list(inside)) + 1)).rstrip()
