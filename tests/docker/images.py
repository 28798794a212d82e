"""Builds and runs the Dockerfile's images with buildah, which needs no engine and pulls nothing."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.docker.tools import DOCKER, output_of
from tests.support import ROOT

_DEBIAN = ROOT / ".venvs/debian"  # Kept between runs.
# What the official slim Python images add to Debian.
_PACKAGES = (
    "ca-certificates,libbz2-1.0,libexpat1,libffi8,liblzma5,libncursesw6,libreadline8,libsqlite3-0,"
    "libssl3,libuuid1,netbase,tzdata,zlib1g"
)
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


class Buildah:
    def __init__(self, folder):
        if os.geteuid() != 0 or not all(map(shutil.which, ["buildah", "debootstrap"])):
            pytest.skip("needs root, buildah and debootstrap")
        self._command = [
            "buildah",
            "--storage-driver=vfs",
            f"--root={folder / 'storage'}",
            f"--runroot={folder / 'state'}",
        ]

    def __call__(self, *arguments):
        return output_of(*self._command, *arguments).strip()

    def make_base(self, python_version):
        """An image laid out like the official one: Debian, with Python in /usr/local."""
        python = _python_folder(python_version)
        container = self("from", "scratch")
        root = Path(self("mount", container))
        output_of("cp", "--archive", f"{_debian()}/.", root)
        leave_out = shutil.ignore_patterns("site-packages", "test", "EXTERNALLY-MANAGED", "*.a")
        shutil.copytree(python / "lib", root / "usr/local/lib", True, leave_out, dirs_exist_ok=True)
        shutil.copy(python / f"bin/python{python_version}", root / "usr/local/bin/python")
        output_of("chroot", root, "sh", "-c", "ldconfig && /usr/local/bin/python -m ensurepip")
        shutil.copy(os.environ.get("SSL_CERT_FILE", _CERTIFICATES), f"{root}{_CERTIFICATES}")
        variables = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"} | _index_settings()
        self("config", *(f"--env={name}={x}" for name, x in variables.items()), container)
        return self("commit", "--quiet", "--rm", container)

    def build(self, target, **arguments):
        options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        options += ["--isolation=chroot", "--pull-never", f"--file={DOCKER / 'Dockerfile'}"]
        self("bud", *options, f"--target={target}", f"--tag={target}", ROOT)
        return self("from", "--pull-never", target)

    def run(self, container, *command):
        """As the image's user, in a network namespace that has only its loopback."""
        offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        run = [*self._command, "run", "--isolation=chroot", container, "--"]
        return output_of(*offline, *run, *command, stdin=subprocess.DEVNULL).strip()


def _debian():
    if not _DEBIAN.exists():
        partial = _DEBIAN.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        options = ["--variant=minbase", f"--include={_PACKAGES}"]
        # Its own mount namespace, so that a failure leaves nothing mounted.
        output_of("unshare", "--mount", "debootstrap", *options, "bookworm", partial)
        output_of("chroot", partial, "apt-get", "clean")
        partial.rename(_DEBIAN)
    return _DEBIAN


def _python_folder(version):
    command = ["scripts/find-python", "--fetch", version]
    python = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout.strip()
    folder = python and output_of(python, "-c", "import sys; print(sys.base_prefix)").strip()
    if folder in ("", "/usr"):
        pytest.skip(f"needs a Python {version} that can be copied: pyenv's, uv's or micromamba's")
    return Path(folder)


def _index_settings():
    """Lets pip and uv in the image reach the index that this machine's pip uses."""
    settings = dict.fromkeys(["SSL_CERT_FILE", "PIP_CERT"], _CERTIFICATES)
    command = ["python3", "-m", "pip", "config", "get", "global.index-url"]
    configured = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    if index := os.environ.get("PIP_INDEX_URL", configured):
        settings |= {"PIP_INDEX_URL": index, "UV_DEFAULT_INDEX": index}
    return settings
