"""A nest of arrays and some JSON in one safetensors file, with a version and a checksum."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from qfleet.errors import InputError
from qfleet.system.files import write_atomically
from qfleet.version import FORMAT_VERSION, check_format_version


class DamagedFile(InputError):
    """A stored file that is cut off, fails its checksum, or was not written by qfleet."""


class TensorFile(NamedTuple):
    """What such a file holds: arrays by their path in the nest, and the JSON beside them."""

    path: Path
    arrays: dict[str, np.ndarray]
    about: dict[str, Any]

    def as_nest(self, template: Any, prefix: str = "") -> Any:
        """The arrays under `prefix`, in the structure of `template`, whose shapes must match."""
        wanted = _named_leaves(template)
        stored = {
            name.removeprefix(prefix): array
            for name, array in self.arrays.items()
            if name.startswith(prefix)
        }
        for name in sorted(wanted.keys() | stored.keys()):
            found, needed = (
                f"shape {side[name].shape}" if name in side else "nothing"
                for side in (stored, wanted)
            )
            if found != needed:
                raise InputError(
                    f"{self.path} is of another network: for {name} it has {found}, and this "
                    f"one has {needed}. Use the same environment, torso and network settings."
                )
        return jax.tree.unflatten(jax.tree.structure(template), [stored[name] for name in wanted])


def write_tensors(path: Path, nest: Any, about: dict[str, Any]) -> None:
    arrays = {name: np.array(leaf, order="C") for name, leaf in _named_leaves(nest).items()}
    text = json.dumps(about)
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "about": text,
        "crc32": _checksum(arrays, text),
    }
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read_tensors(path: Path) -> TensorFile:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise DamagedFile(f"{path} is damaged or cut off ({error}).") from None
    if "format_version" not in metadata:
        raise DamagedFile(f"{path} is damaged, or was not written by qfleet.")
    check_format_version(metadata["format_version"], path)
    if metadata.get("crc32") != _checksum(arrays, metadata.get("about", "")):
        raise DamagedFile(f"{path} is damaged: its checksum does not match.")
    return TensorFile(path, arrays, json.loads(metadata["about"]))


def _named_leaves(nest: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(nest)
    }


def _checksum(arrays: dict[str, np.ndarray], text: str) -> str:
    checksum = zlib.crc32(text.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), zlib.crc32(name.encode(), checksum))
    return str(checksum)
