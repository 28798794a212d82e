"""What keeps a run's processes from others: a private folder, and a private network."""

import fcntl
import shutil
import socket
import struct
import subprocess
import tempfile

from qfleet.errors import InputError

UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]


def private_folder() -> "tempfile.TemporaryDirectory[str]":
    """A folder that only this user can open. Its path is short: a socket's may have 107 bytes."""
    parent = None if len(tempfile.gettempdir()) < 16 else "/tmp"
    return tempfile.TemporaryDirectory("", "qfleet-", parent, ignore_cleanup_errors=True)


def require_private_network() -> None:
    """Refuses a system where `UNSHARE` cannot make a network namespace."""
    if not shutil.which("unshare"):
        raise InputError("private_network needs the unshare command. Install util-linux.")
    trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    if trial.returncode:
        raise InputError(
            f"This system does not allow a private network ({trial.stderr.strip()}). Allow "
            "unprivileged user namespaces, or leave private_network out."
        )


def bring_up_loopback() -> None:
    """Turns on the loopback, which a new network namespace has down."""
    set_flags, up = 0x8914, 0x1  # SIOCSIFFLAGS and IFF_UP: this way `ip` need not be installed.
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))
