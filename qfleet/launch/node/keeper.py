"""A node's first process. It forks the worker, and forks another when that one ends early."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from qfleet import interrupts
from qfleet.errors import InputError, RunError, notify
from qfleet.launch.restarts import KILLED, Restarts
from qfleet.messages import Disconnected

_POLL_SECONDS = 0.1
_SECONDS_TO_CLOSE = 3
_MOST_FRESH_STARTS = 100  # In an hour. They are seldom this node's fault, so they count apart.
_PR_SET_PDEATHSIG = 1


class _Crash(Exception):
    pass


class Keeper:
    """The keeper, as its worker sees it."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._sending = threading.Lock()

    def set_max_restarts(self, most: int) -> None:
        self._send(most)

    def end(self, outcome: BaseException | None) -> None:
        """The first outcome counts. The worker then has a few seconds to close what it has open."""
        self._send(outcome)

    def _send(self, message: Any) -> None:
        with self._sending:
            self._pipe.send(message)


def keep(role: str, work: Callable[[Keeper], None], max_restarts: int, saves: bool) -> None:
    """Import what `work` needs first, so that a restart is quick, but start no thread or device.

    After a signal, only a worker that `saves` may take as long as it likes.
    """
    restarts, fresh_starts = Restarts(max_restarts), Restarts(_MOST_FRESH_STARTS)
    with interrupts.held():
        while (outcome := _run_worker(work, restarts, saves)) is not None:
            if not isinstance(outcome, Disconnected | _Crash):
                raise outcome
            interrupts.check()
            if isinstance(outcome, _Crash):
                restarts.allow(role, str(outcome))
            else:
                if not fresh_starts.count(role):
                    raise RunError(f"{outcome} The {role} has started over too often.")
                notify(f"{outcome} The {role} starts over.")
            time.sleep(0.5)


def _run_worker(work: Callable[[Keeper], None], restarts: Restarts, saves: bool) -> Any:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    worker = multiprocessing.get_context("fork").Process(
        target=_work, args=[work, Keeper(sender), os.getpid()]
    )
    worker.start()
    deadline = None
    try:
        while True:
            is_alive = worker.is_alive()
            if receiver.poll(_POLL_SECONDS):
                if not isinstance(message := receiver.recv(), int):
                    worker.join(_SECONDS_TO_CLOSE)
                    return message
                restarts.most = message
            elif not is_alive:
                return _Crash(KILLED)
            if interrupts.is_pending() and deadline is None:
                worker.terminate()
                deadline = time.monotonic() + _SECONDS_TO_CLOSE
            if deadline and not saves and time.monotonic() > deadline:
                return KeyboardInterrupt()
    finally:
        assert worker.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)  # With whatever its simulators started.
        worker.kill()
        worker.join()
        receiver.close()
        sender.close()


def _work(work: Callable[[Keeper], None], keeper: Keeper, keeper_pid: int) -> None:
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        if os.getppid() == keeper_pid:
            work(keeper)
            keeper.end(None)
    except (InputError, RunError, Disconnected, KeyboardInterrupt) as error:
        keeper.end(error)
    except BaseException:
        keeper.end(_Crash(traceback.format_exc().rstrip()))
    sys.stdout.flush()
    os._exit(0)  # Threads may be stuck in calls to nodes that have gone.
