"""Runs a program in child processes, and relays its metrics, output and failures."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

import cloudpickle
import psutil

from qfleet import interrupts
from qfleet.errors import InputError, RunError, notify
from qfleet.launch.launchpad.mailbox import Mailbox
from qfleet.runs.plan import Plan
from qfleet.runs.progress import Listener

_POLL_SECONDS = 0.05
_UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_CHATTER = re.compile(
    r"\[reverb/cc/|\[courier/|Reverb client connecting|Writer-object deleted|^\[\w+/\d+\] *$"
)


def require_private_network() -> None:
    if not shutil.which("unshare"):
        raise InputError("private_network needs the unshare command. Install util-linux.")
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    if trial.returncode:
        raise InputError(
            f"This system does not allow a private network ({trial.stderr.strip()}). Allow "
            "unprivileged user namespaces, or leave private_network out and use a firewall."
        )


def warn_of_open_ports() -> None:
    notify(
        "Launchpad's and Reverb's ports have no authentication and listen on every interface; "
        "--private-network closes them off."
    )


def run(plan: Plan, listener: Listener) -> None:
    if not plan.config.private_network:
        warn_of_open_ports()
    with contextlib.ExitStack() as stack:
        mailbox = Mailbox(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qfleet-"))))
        mailbox.plan.write_bytes(_pickled(plan))
        relay = _Relay(
            listener,
            letters=stack.enter_context(mailbox.letters.open("w+b")),
            output=stack.enter_context(mailbox.output.open("w+b")),
        )
        host = _start_host(mailbox, plan.config.private_network)
        try:
            while host.poll() is None and not interrupts.is_pending():
                relay.pass_on()
                time.sleep(_POLL_SECONDS)
        finally:
            _stop(host, mailbox)
        relay.pass_on()
    is_finished = plan.directory.read_summary() is not None
    if relay.dead_nodes and not (is_finished or interrupts.is_pending()):
        raise RunError(
            f"The {relay.dead_nodes[0]} node died without a traceback: it was killed, ran out of "
            "memory or crashed in native code."
        )
    if relay.errors:
        raise relay.errors[0]
    interrupts.check()
    if not is_finished:
        raise RunError("The program was stopped from outside. Go on with `qfleet resume`.")


class _Relay:
    def __init__(self, listener: Listener, letters: BinaryIO, output: BinaryIO) -> None:
        self._listener, self._letters, self._output = listener, letters, output
        self.errors: list[Exception] = []
        self.dead_nodes: list[str] = []

    def pass_on(self) -> None:
        for raw in _new_lines(self._output):
            line = _COLOURS.sub("", raw.decode(errors="replace")).rstrip()
            if line and not _CHATTER.search(line):
                print(line, file=sys.stderr)
        for kind, body in map(json.loads, _new_lines(self._letters)):
            if kind == "row":
                self._listener(body)
            elif kind == "death":
                self.dead_nodes.append(body)
            else:
                self.errors.append(InputError(body) if kind == "refusal" else RunError(body))


def _new_lines(file: BinaryIO) -> list[bytes]:
    *lines, unfinished = file.read().split(b"\n")
    file.seek(-len(unfinished), os.SEEK_CUR)
    return lines


def _pickled(plan: Plan) -> bytes:
    config = dataclasses.replace(plan.config, on_metrics=None)  # It is called in this process.
    try:
        return bytes(cloudpickle.dumps(dataclasses.replace(plan, config=config)))
    except Exception as error:
        raise InputError(
            f"env, env_kwargs or torso cannot be sent to another process ({error}). "
            "Put it in a module, and name it as module:callable."
        ) from None


def _start_host(mailbox: Mailbox, private_network: bool) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "qfleet.launch.launchpad.host", str(mailbox.folder)]
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with mailbox.output.open("ab") as output:
        return subprocess.Popen(
            [*(_UNSHARE if private_network else []), *command, str(os.getpid())],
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
    # With nothing to save, there is no need to wait for a host that is still importing.
    with contextlib.suppress(subprocess.TimeoutExpired):
        host.wait(3)
    while host.poll() is None and mailbox.unsaved_work.exists():
        time.sleep(_POLL_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(host.pid, signal.SIGKILL)
    host.wait()
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline and _has_live_member(host.pid):
        time.sleep(_POLL_SECONDS)


def _has_live_member(group: int) -> bool:
    for process in psutil.process_iter(["status"]):
        with contextlib.suppress(ProcessLookupError):
            if process.info["status"] != psutil.STATUS_ZOMBIE and os.getpgid(process.pid) == group:
                return True
    return False
