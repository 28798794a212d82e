"""Several hosts on one machine: network namespaces on a bridge, with no route out.

Everything lives in a user namespace, so it needs no root and leaves the machine's network alone.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
_WITH_HOSTS_FILE = 'mount --bind "$0" /etc/hosts && exec "$@"'


class Network:
    """One host for each name. Entering skips the test where namespaces cannot be had.

    With `as_root` there is no user namespace, for daemons that change their groups.
    """

    def __init__(self, names, as_root=False):
        self._as_root = as_root
        self._numbers = {name: number for number, name in enumerate(names, start=2)}
        assert len(self._numbers) < 250
        self._ip = shutil.which("ip", path=_PATH)
        self._pids = {}

    def __enter__(self):
        self._skip_if_impossible()
        with contextlib.ExitStack() as stack:
            self._hosts_file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "hosts"
            lines = [f"{self.address(name)} {name}\n" for name in self._numbers]
            self._hosts_file.write_text("".join(["127.0.0.1 localhost\n", *lines]))
            self._switch = _hold(
                stack, "unshare", "--net", *["--map-root-user"] * (not self._as_root)
            )
            self._configure(self._switch, "link add name switch up type bridge")
            for name in self._numbers:
                self._pids[name] = _hold(
                    stack, *self._enter(self._switch), "unshare", "--net", "--uts"
                )
                self._plug_in(name)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def address(self, name):
        return f"10.77.0.{self._numbers[name]}"

    def prefix(self, name):
        """Runs what follows on that host, with the same pid and working directory."""
        own_mounts = ["unshare", "--mount", "sh", "-c", _WITH_HOSTS_FILE, str(self._hosts_file)]
        return [*self._enter(self._pids[name]), "--uts", *own_mounts]

    def cut(self, name):
        """Drops every packet to and from the host. Its link stays up, and nobody gets an error."""
        self._configure(self._switch, f"link set {self._port(name)} nomaster")

    def heal(self, name):
        self._configure(self._switch, f"link set {self._port(name)} master switch")

    def _plug_in(self, name):
        pid = self._pids[name]
        self._configure(
            self._switch,
            f"link add name {self._port(name)} up master switch type veth "
            f"peer name eth0 address {self._mac(name)} netns {pid}",
        )
        self._configure(
            pid,
            "link set lo up",
            f"address add {self.address(name)}/24 dev eth0",
            "link set eth0 up",
            # With ARP, a cut would soon show as "no route to host" rather than as silence.
            *(
                f"neighbour add {self.address(other)} lladdr {self._mac(other)} dev eth0"
                for other in self._numbers
                if other != name
            ),
        )
        subprocess.run([*self._enter(pid), "--uts", "hostname", name], check=True)

    def _configure(self, pid, *commands):
        script = "\n".join([*commands, ""])
        subprocess.run(
            [*self._enter(pid), self._ip, "-batch", "-"], input=script, text=True, check=True
        )

    def _enter(self, pid):
        user = [] if self._as_root else ["--preserve-credentials", "--user"]
        return ["nsenter", f"--target={pid}", *user, "--net"]

    def _port(self, name):
        return f"port{self._numbers[name]}"

    def _mac(self, name):
        return f"02:00:00:00:00:{self._numbers[name]:02x}"

    def _skip_if_impossible(self):
        if not (self._ip and shutil.which("unshare") and shutil.which("nsenter")):
            pytest.skip("needs Linux with iproute2 and util-linux")
        command = ["unshare", "--map-root-user", "--net", "--mount", "true"]
        trial = subprocess.run(command, capture_output=True, text=True)
        if trial.returncode:
            pytest.skip(f"needs user namespaces: {trial.stderr.strip()}")


def _hold(stack, *unshare):
    """Keeps new namespaces alive until the stack closes or this process dies."""
    command = [*unshare, "sh", "-c", "echo ready && exec cat"]
    holder = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    )
    stack.callback(holder.kill)
    assert holder.stdout.readline() == b"ready\n"
    return holder.pid
