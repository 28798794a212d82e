"""Turns the signals that end a run into a KeyboardInterrupt, raised only where that is safe."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from qfleet.errors import RunError


class _State(threading.local):
    """Whether a thread has a signal pending, and may raise it.

    Handlers run in the main thread, so other threads never see one.
    """

    pending = False
    allowed = False
    event = threading.Event()  # Never set. `raised_by` puts another in its place.


_state = _State()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Holds signals back until `check` or `allowed`, then gives the caller its handlers back."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # A closed terminal and a scheduler's warning end a run too, unless `nohup` or the caller has
    # already chosen what they do.
    warnings = signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
    fatal = [x for x in warnings if signal.getsignal(x) is signal.SIG_DFL]
    originals = {x: signal.signal(x, _handle) for x in (signal.SIGINT, signal.SIGTERM, *fatal)}
    try:
        yield
        check()
    except RunError:
        raise  # It may say that the last checkpoint failed.
    except Exception:
        check()  # An import that is interrupted can report it as some other error.
        raise
    finally:
        _state.pending = False
        for kind, handler in originals.items():
            signal.signal(kind, signal.SIG_DFL if handler is None else handler)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Marks work that may take long, and whose half-done state is thrown away."""
    was_allowed, _state.allowed = _state.allowed, True
    try:
        check()
        yield
    finally:
        _state.allowed = was_allowed


def raised_by(event: threading.Event) -> None:
    """Makes an event stand for a signal in this thread, which no real signal reaches."""
    _state.event = event


def is_pending() -> bool:
    return _state.pending or _state.event.is_set()


def check() -> None:
    """Raises KeyboardInterrupt if a signal has been held back."""
    if is_pending():
        raise KeyboardInterrupt


def _handle(kind: int, frame: FrameType | None) -> None:
    _state.pending = True
    if _state.allowed:
        raise KeyboardInterrupt
