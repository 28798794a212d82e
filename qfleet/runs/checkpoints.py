"""Checkpoints of the learner: numbered files, of which the last two are kept."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from qfleet.errors import InputError, notify
from qfleet.learners.update import LearnerState
from qfleet.runs.counters import Counters
from qfleet.runs.directory import RunDirectory
from qfleet.system.files import writing
from qfleet.system.tensors import DamagedFile, TensorFile, read_tensors, write_tensors


def save_checkpoint(
    directory: RunDirectory, state: LearnerState, counters: Counters, about: dict[str, Any]
) -> None:
    with writing(directory.checkpoints):
        directory.checkpoints.mkdir(exist_ok=True)
        older = _oldest_first(directory)
    number = _number(older[-1]) + 1 if older else 0
    path = directory.checkpoints / f"learner-{number:06d}.safetensors"
    write_tensors(path, state, about | {"counters": dataclasses.asdict(counters)})
    for old in older[:-1]:
        with writing(old):
            old.unlink()


def newest_checkpoint(directory: RunDirectory) -> TensorFile | None:
    """Falls back on an older checkpoint, and says so. None only if there never was one."""
    faults: list[str] = []
    for path in reversed(_oldest_first(directory)):
        try:
            checkpoint = read_tensors(path)
        except DamagedFile as error:
            faults.append(str(error))
            continue
        if "counters" not in checkpoint.about:
            faults.append(f"{path} is no checkpoint.")
            continue
        if faults:
            notify(f"{' '.join(faults)} Using the older checkpoint {path.name}.")
        return checkpoint
    if faults or directory.has_metrics():
        raise InputError(
            f"{directory.checkpoints} holds no whole checkpoint. {' '.join(faults)} Restore one "
            "from a backup, or start a new run from the saved policy with init_from."
        )
    return None


def _oldest_first(directory: RunDirectory) -> list[Path]:
    """Less the copies that a file manager or a cloud drive makes, under longer names."""
    paths = directory.checkpoints.glob("learner-*.safetensors")
    return sorted((x for x in paths if re.fullmatch(r"learner-[0-9]+", x.stem)), key=_number)


def _number(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])
