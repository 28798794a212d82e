"""Runs an engine's host in a child process, and relays its metrics, output and failures."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import psutil

from qfleet import interrupts
from qfleet.errors import InputError, RunError
from qfleet.launch.mailbox import Mailbox
from qfleet.launch.private_network import UNSHARE, warn_of_open_ports
from qfleet.launch.ray.order import make_order
from qfleet.runs.plan import Plan
from qfleet.runs.progress import Listener

_POLL_SECONDS = 0.05
_MOST_OUTPUT_BYTES = 2**24
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_CHATTER = re.compile(
    r"\[reverb/cc/|\[courier/|Reverb client connecting|Writer-object deleted|^\[\w+/\d+\] *$"
    r"|\.ready failed\. There are infinite retries|PYTHON worker processes have been started"
)


def run_on_launchpad(plan: Plan, listener: Listener) -> None:
    if not plan.config.private_network:
        warn_of_open_ports()
    _supervise("qfleet.launch.launchpad.host", plan, _sendable(plan), listener)


def run_on_ray(plan: Plan, listener: Listener) -> None:
    _supervise("qfleet.launch.ray.host", plan, make_order(_sendable(plan)), listener)


def _supervise(module: str, plan: Plan, order: Any, listener: Listener) -> None:
    with contextlib.ExitStack() as stack:
        # Ray keeps sockets in here, and their paths may not be much over 100 bytes.
        parent = None if len(tempfile.gettempdir()) < 16 else "/tmp"
        scratch = tempfile.TemporaryDirectory("", "qfleet-", parent, ignore_cleanup_errors=True)
        mailbox = Mailbox(Path(stack.enter_context(scratch)))
        mailbox.plan.write_bytes(_pickled(order))
        relay = _Relay(
            listener,
            letters=stack.enter_context(mailbox.letters.open("w+b")),
            output=stack.enter_context(mailbox.output.open("w+b")),
        )
        host = _start_host(module, mailbox, plan.config.private_network)
        try:
            while host.poll() is None and not interrupts.is_pending():
                relay.pass_on()
                time.sleep(_POLL_SECONDS)
        finally:
            _stop(host, mailbox)
        relay.pass_on()
    is_finished = plan.directory.finished_summary(plan.config.steps) is not None
    if relay.deaths and not (is_finished or interrupts.is_pending()):
        raise RunError(relay.deaths[0])
    if relay.errors:
        raise relay.errors[0]
    interrupts.check()
    if not is_finished:
        raise RunError("The run was stopped from outside. Go on with `qfleet resume`.")


class _Relay:
    def __init__(self, listener: Listener, letters: BinaryIO, output: BinaryIO) -> None:
        self._listener, self._letters, self._output = listener, letters, output
        self.errors: list[Exception] = []
        self.deaths: list[str] = []

    def pass_on(self) -> None:
        lines = _new_lines(self._output)
        if self._output.tell() > _MOST_OUTPUT_BYTES:  # A chatty environment would fill the disk.
            self._output.truncate(0)  # Its writers append, so at most a line under way is lost.
            self._output.seek(0)
        for raw in lines:
            line = _COLOURS.sub("", raw.decode(errors="replace")).rstrip()
            if line and not _CHATTER.search(line):
                print(line, file=sys.stderr)
        for kind, body in map(json.loads, _new_lines(self._letters)):
            if kind == "row":
                self._listener(body)
            elif kind == "death":
                self.deaths.append(body)
            else:
                self.errors.append(InputError(body) if kind == "refusal" else RunError(body))


def _new_lines(file: BinaryIO) -> list[bytes]:
    *lines, unfinished = file.read().split(b"\n")
    file.seek(-len(unfinished), os.SEEK_CUR)
    return lines


def _sendable(plan: Plan) -> Plan:
    config = dataclasses.replace(plan.config, on_metrics=None)  # It is called in this process.
    return dataclasses.replace(plan, task=dataclasses.replace(plan.task, config=config))


def _pickled(order: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(order))
    except Exception as error:
        raise InputError(
            f"env, env_kwargs or torso cannot be sent to another process ({error}). "
            "Put it in a module, and name it as module:callable."
        ) from None


def _start_host(module: str, mailbox: Mailbox, is_private: bool) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", module, str(mailbox.folder), str(os.getpid())]
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with mailbox.output.open("ab") as output:
        return subprocess.Popen(
            [*UNSHARE, *command, "private"] if is_private else command,
            stdin=subprocess.PIPE,  # It closes when this process dies, however that happens.
            stdout=output,
            stderr=output,
            env=os.environ
            | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", "TMPDIR": str(mailbox.folder)},
            start_new_session=True,
        )


def _stop(host: "subprocess.Popen[bytes]", mailbox: Mailbox) -> None:
    assert host.stdin
    host.stdin.close()
    family = _descendants(host.pid)  # Ray's workers have process groups of their own.
    # With nothing to save, there is no need to wait for a host that is still importing.
    with contextlib.suppress(subprocess.TimeoutExpired):
        host.wait(3)
    while host.poll() is None and mailbox.unsaved_work.exists():
        time.sleep(_POLL_SECONDS)
    family += _descendants(host.pid) if host.poll() is None else []
    with contextlib.suppress(ProcessLookupError):
        os.killpg(host.pid, signal.SIGKILL)
    host.wait()
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline and _has_live_member(host.pid, family):
        time.sleep(_POLL_SECONDS)


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return list(psutil.Process(pid).children(recursive=True))
    except psutil.NoSuchProcess:
        return []


def _has_live_member(group: int, family: list[psutil.Process]) -> bool:
    for process in psutil.process_iter(["status"]):
        with contextlib.suppress(ProcessLookupError):
            is_member = process in family or os.getpgid(process.pid) == group
            if is_member and process.info["status"] != psutil.STATUS_ZOMBIE:
                return True
    return False
