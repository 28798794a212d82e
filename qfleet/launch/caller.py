"""The caller's side of a run on an engine: supervises the host, and relays what it reports."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import psutil

from qfleet.errors import RunError
from qfleet.launch.launchpad.job import Job
from qfleet.launch.launchpad.unix import private_folder
from qfleet.launch.mailbox import Mailbox, new_messages, print_new_output
from qfleet.launch.private_network import UNSHARE
from qfleet.launch.ray.job import make_ray_job
from qfleet.launch.supervisor import SECONDS_TO_CLOSE, supervise
from qfleet.messages import Listener
from qfleet.runs.plan import Plan
from qfleet.system import interrupts
from qfleet.system.pickling import pickled
from qfleet.system.restarts import KILLED, Crash

_CACHE_SETTINGS = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")


def run(plan: Plan, listener: Listener) -> None:
    config = dataclasses.replace(plan.config, on_metrics=None)  # It is called in this process.
    plan = dataclasses.replace(plan, task=dataclasses.replace(plan.task, config=config))
    make_job = make_ray_job if config.launch == "ray" else Job.of
    job = pickled(make_job(plan), "env, env_kwargs, agent or torso")
    with private_folder() as folder:
        mailbox = Mailbox(Path(folder))
        mailbox.job.write_bytes(job)
        supervise([_Host(plan, mailbox, listener)], interrupts.is_pending)
    interrupts.check()


class _Host:
    """A worker that leads a session, which is how all that it started can be ended."""

    name, saves = "launcher", True

    def __init__(self, plan: Plan, mailbox: Mailbox, listener: Listener) -> None:
        self._plan, self._mailbox, self._listener = plan, mailbox, listener
        self.max_restarts = plan.config.max_restarts
        self._process: subprocess.Popen[bytes] | None = None
        self._family: list[psutil.Process] = []
        self._error: Exception | None = None
        self._deadline: float | None = None

    def start(self, is_restart: bool) -> None:
        config, mailbox = self._plan.config, self._mailbox
        command = [sys.executable, "-m", f"qfleet.launch.{config.launch}.host"]
        command += [str(mailbox.folder), str(os.getpid()), *["restart"] * is_restart]
        mailbox.unsaved_work.unlink(missing_ok=True)
        self._messages, self._output = mailbox.messages.open("w+b"), mailbox.output.open("w+b")
        with mailbox.output.open("ab") as output:
            self._process = subprocess.Popen(
                [*UNSHARE, *command, "private"] if config.private_network else command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | _environment(mailbox),
                start_new_session=True,
            )

    def poll(self) -> bool:
        if self._process is None:
            return True
        is_overdue = self._deadline and time.monotonic() > self._deadline
        has_ended = self._process.poll() is not None
        self._relay()
        if not (has_ended or (is_overdue and not self._mailbox.unsaved_work.exists())):
            return False
        self.kill()
        if self._error:
            raise self._error
        if self._deadline or self._plan.directory.finished_summary(self._plan.config.steps):
            return True
        if self._plan.config.launch == "ray":  # Its driver dies with the cluster.
            raise RunError("The run was stopped from outside. Go on with `qfleet resume`.")
        raise Crash(KILLED)

    def stop(self) -> None:
        self._deadline = time.monotonic() + SECONDS_TO_CLOSE
        if self._process and self._process.stdin:
            with contextlib.suppress(psutil.NoSuchProcess):  # Some may have sessions of their own.
                self._family = psutil.Process(self._process.pid).children(recursive=True)
            self._process.stdin.close()

    def kill(self) -> None:
        if (process := self._process) is None:
            return
        self._process, deadline = None, time.monotonic() + SECONDS_TO_CLOSE
        with process, self._messages, self._output:
            while _kill_session(process.pid, self._family) and time.monotonic() < deadline:
                time.sleep(0.02)
            with self._mailbox.output.open("ab") as output:
                output.write(b"\n")  # A worker's last words may lack it.
            print_new_output(self._output)

    def _relay(self) -> None:
        print_new_output(self._output)
        for message in new_messages(self._messages):
            if isinstance(message, Exception):
                self._error = self._error or message
            else:  # A callback that raises is not called again, so the run can stop in order.
                listener, self._listener = self._listener, bool
                listener(message)
                self._listener = listener


def _environment(mailbox: Mailbox) -> dict[str, str]:
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    cache = {name.upper(): jax.config.values[name] for name in _CACHE_SETTINGS}
    return {
        **{name: str(value) for name, value in cache.items() if value is not None},
        **{"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", "TMPDIR": str(mailbox.folder)},
    }


def _kill_session(session: int, others: list[psutil.Process]) -> bool:
    """Whether any was still alive."""
    found = False
    for process in psutil.process_iter(["status"]):
        with contextlib.suppress(ProcessLookupError, psutil.Error):
            is_member = process in others or os.getsid(process.pid) == session
            if is_member and process.info["status"] != psutil.STATUS_ZOMBIE:
                process.kill()
                found = True
    return found
