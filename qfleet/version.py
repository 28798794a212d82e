"""The version of the code, and that of the files that it stores."""

from qfleet.errors import InputError

VERSION = "0.1.0"  # Nodes compare it, since they must all run the same code.
FORMAT_VERSION = 1


def check_format_version(version: object, path: object) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version}, but this qfleet reads version "
            f"{FORMAT_VERSION}. Upgrade qfleet."
        )
