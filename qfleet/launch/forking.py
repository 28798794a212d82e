"""Workers on this machine: a role in a forked process, or in a thread."""

import contextlib
import ctypes
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from qfleet.errors import InputError, RunError, concealed, concealing_errors
from qfleet.launch.supervisor import SECONDS_TO_CLOSE
from qfleet.messages import Disconnected
from qfleet.system import interrupts
from qfleet.system.restarts import Crash, cause_of_exit

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


class Parent:
    """The supervising process, as its worker sees it."""

    def __init__(self, pipe: Connection, is_restart: bool) -> None:
        self._pipe, self._pid, self._sending = pipe, os.getpid(), threading.Lock()
        self.is_restart = is_restart

    @property
    def is_another_process(self) -> bool:
        return os.getpid() != self._pid

    def set_max_restarts(self, count: int) -> None:
        """Passes on the run's `max_restarts`, which a node learns only once it has joined."""
        self._send(count)

    def report_end(self, error: BaseException | None) -> None:
        """Says how the role has ended. Only the first report counts.

        The worker then has a few seconds to close what it has open.
        """
        self._send(error)

    def _send(self, news: int | BaseException | None) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._pipe.send(news)


class ForkedWorker:
    """A role in a forked process.

    The parent must have started no thread or device: a child that used it would hang. `module` is
    imported before the fork, so that workers share it and restart quickly.
    """

    def __init__(
        self, name: str, role: Callable[[Parent], None], module: str, max_restarts: int, saves: bool
    ) -> None:
        self.name, self.max_restarts, self.saves = name, max_restarts, saves
        self._role, self._module = role, module
        self._child: Any = None
        self._is_stopping = False

    def start(self, is_restart: bool) -> None:
        importlib.import_module(self._module)
        self._ending: tuple[BaseException | None, float] | None = None
        self._pipe, pipe = multiprocessing.Pipe(duplex=False)
        self._spawn(pipe, Parent(pipe, is_restart))

    def poll(self) -> bool:
        if self._child is None:
            return True
        is_alive = self._child.is_alive()
        with contextlib.suppress(EOFError, OSError):
            while not self._ending and self._pipe.poll():
                news = self._pipe.recv()
                if isinstance(news, int):
                    self.max_restarts = news
                else:
                    self._ending = (news, time.monotonic() + SECONDS_TO_CLOSE)
        if is_alive and not (self._ending and time.monotonic() > self._ending[1]):
            return False
        error = self._ending[0] if self._ending else Crash(cause_of_exit(self._child.exitcode))
        self.kill()
        if isinstance(error, KeyboardInterrupt):
            error = None if self._is_stopping else Crash("It was stopped by a signal.")
        if error:
            raise error
        return True

    def stop(self) -> None:
        self._is_stopping = True
        if self._child:
            self._child.terminate()

    def kill(self) -> None:
        if child := self._child:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # With whatever its simulators started.
            child.kill()
            child.join()
            self._pipe.close()
        self._child = None

    def _spawn(self, pipe: Connection, parent: Parent) -> None:
        arguments = [parent, os.getpid()]
        self._child = multiprocessing.get_context("fork").Process(target=self._main, args=arguments)
        gc.freeze()  # A collection writes to every object, and so would copy the shared pages.
        with pipe:
            self._child.start()

    def _main(self, parent: Parent, supervisor_pid: int) -> None:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It may still write to the terminal.
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        libc.prctl(_PR_SET_NAME, f"qfleet {self.name}".encode())  # For `top`.
        if os.getppid() == supervisor_pid:
            self._run(parent)
        sys.stdout.flush()
        os._exit(0)  # Threads may be stuck in calls to nodes that have gone.

    def _run(self, parent: Parent) -> None:
        try:
            with concealing_errors():
                self._role(parent)
            parent.report_end(None)
        except (InputError, RunError, Disconnected, KeyboardInterrupt) as error:
            parent.report_end(error)
        except BaseException:
            parent.report_end(Crash(concealed(traceback.format_exc()).rstrip()))


class ThreadWorker(ForkedWorker):
    """A role in a thread. A thread cannot be ended, so none takes another's place."""

    def start(self, is_restart: bool) -> None:
        if is_restart:
            raise RunError(f"The {self.name} is a thread, so it cannot be started again.")
        super().start(is_restart)

    def stop(self) -> None:
        self._is_stopping = True
        self._signal.set()

    def kill(self) -> None:
        self._child = None

    def _spawn(self, pipe: Connection, parent: Parent) -> None:
        def main() -> None:
            interrupts.raised_by(self._signal)
            self._run(parent)

        self._signal = threading.Event()
        self._child = threading.Thread(target=main, name=self.name, daemon=True)
        self._child.start()
