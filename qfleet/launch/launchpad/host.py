"""Launches a program, restarts its actors and evaluator, and outlives its nodes."""

import os
import pickle
import re
import signal
import subprocess
import time
from typing import NamedTuple

import psutil

from qfleet.errors import RunError
from qfleet.launch.host import host, is_dismissed
from qfleet.launch.mailbox import Mailbox
from qfleet.launch.restarts import KILLED, Restarts
from qfleet.launchpad_extra import import_launchpad_module

_POLL_SECONDS = 0.1
_SECONDS_TO_CLOSE_ENVIRONMENTS = 2
_NO_ACCELERATOR = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}


class _Node(NamedTuple):
    process: psutil.Process
    command: list[str]
    environment: dict[str, str]

    @property
    def is_alive(self) -> bool:
        return bool(self.process.status() != psutil.STATUS_ZOMBIE)


class _Program:
    def __init__(self, mailbox: Mailbox) -> None:
        lp = import_launchpad_module("launchpad")
        import_launchpad_module("reverb")
        from launchpad.nodes.python.local_multi_processing import PythonProcess

        from qfleet.launch.launchpad.program import build_program

        plan = pickle.loads(mailbox.plan.read_bytes())
        program = build_program(plan, mailbox)
        resources = {
            label: PythonProcess(env={} if label == "learner" else _NO_ACCELERATOR)
            for label in program.groups
        }
        lp.launch(program, "local_mp", local_resources=resources, terminal="current_terminal")
        self._mailbox = mailbox
        self._restarts = Restarts(plan.config.max_restarts)
        self._is_stopping = False
        for kind in (signal.SIGTERM, signal.SIGINT):  # `lp.stop` sends the first.
            signal.signal(kind, lambda *_: setattr(self, "_is_stopping", True))
        self._nodes = {
            word: _Node(child, child.cmdline(), child.environ())
            for child in psutil.Process().children()
            for word in child.cmdline()
            if re.fullmatch(r"[a-z]+/\d+", word)
        }

    def watch(self) -> None:
        """Returns when a node asks for a stop, or the supervisor does."""
        while not is_dismissed(_POLL_SECONDS):
            if self._is_stopping or not all(node.is_alive for node in self._nodes.values()):
                # A node may have failed only because a call to a dying one did.
                time.sleep(2 * _POLL_SECONDS)
                for name in ("learner/0", "replay/0"):
                    if not self._nodes[name].is_alive:
                        self._mailbox.send("death", f"The {name} node died. {KILLED}")
                        return
                if self._is_stopping:
                    return
                self._restart_the_dead()

    def stop(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_CLOSE_ENVIRONMENTS
        while self._is_learner_saving() or (
            self._is_anyone_acting() and time.monotonic() < deadline
        ):
            os.killpg(0, signal.SIGTERM)  # Again and again: a node that is starting ignores it.
            time.sleep(_POLL_SECONDS)

    def _restart_the_dead(self) -> None:
        for name, node in self._nodes.items():
            if not node.is_alive:
                self._restarts.allow(f"{name} node", self._mailbox.take_last_words(name) or KILLED)
                node.process.wait()
                fresh = psutil.Popen(node.command, env=node.environment, stdin=subprocess.DEVNULL)
                self._nodes[name] = node._replace(process=fresh)

    def _is_learner_saving(self) -> bool:
        return self._mailbox.unsaved_work.exists() and self._nodes["learner/0"].is_alive

    def _is_anyone_acting(self) -> bool:
        return any(node.is_alive for name, node in self._nodes.items() if name.startswith("actor"))


def _run(mailbox: Mailbox) -> None:
    program = _Program(mailbox)
    try:
        program.watch()
    except RunError as error:
        mailbox.send_failure("launcher", error)
    program.stop()


if __name__ == "__main__":
    host(_run)
