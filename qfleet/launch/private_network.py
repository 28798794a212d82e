"""A network namespace with only a loopback, for a run's processes."""

import fcntl
import shutil
import socket
import struct
import subprocess

from qfleet.errors import InputError

UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]


def require_private_network() -> None:
    if not shutil.which("unshare"):
        raise InputError("private_network needs the unshare command. Install util-linux.")
    trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    if trial.returncode:
        raise InputError(
            f"This system does not allow a private network ({trial.stderr.strip()}). Allow "
            "unprivileged user namespaces, or leave private_network out."
        )


def bring_up_loopback() -> None:
    set_flags, up = 0x8914, 0x1  # SIOCSIFFLAGS and IFF_UP: this way `ip` need not be installed.
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))
