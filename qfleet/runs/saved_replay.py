"""Replay on disk: one folder beside the learner's checkpoints, replaced as a whole."""

import json
import shutil
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qfleet.config.settings import Config, tagged
from qfleet.errors import InputError, notify
from qfleet.replay.table import Saveable
from qfleet.runs.task_identity import run_of
from qfleet.system.files import flush_to_disk
from qfleet.version import FORMAT_VERSION, check_format_version

REFILLS = "The learner is kept; the table refills before learning goes on."
_MANIFEST = "manifest.json"
_SHARE_OF_TIME = 0.02
_SPARE_BYTES = 64 * 2**20  # Left free, so that replay never crowds out a learner's checkpoint.


class ReplaySaver:
    """Saves a table under `root`, if it fits the disk. A save that fails does not end the run."""

    def __init__(self, root: Path, config: Config, table: Saveable, run_id: str) -> None:
        self._root = root
        self._run_id = run_id
        self._config = config
        self._table = table
        self._not_before = 0.0
        self._has_warned = False

    @property
    def is_due(self) -> bool:
        """Whether a periodic save would keep saving within a small share of the run's time."""
        return time.monotonic() >= self._not_before

    def save(self, env_steps: int | None = None) -> None:
        if not self._config.checkpoint_replay:
            return
        started = time.monotonic()
        partial = self._root / ".replay.partial"
        try:
            self._write(partial, env_steps)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            if not self._has_warned:
                notify(f"Replay was not saved ({error}). The learner's checkpoint is whole.")
            self._has_warned = True
        self._not_before = started + (time.monotonic() - started) / _SHARE_OF_TIME

    def _write(self, partial: Path, env_steps: int | None) -> None:
        needed = self._table.size_on_disk()
        if not needed:  # Any partial save here is a replay node's, and under way.
            return
        shutil.rmtree(partial, ignore_errors=True)
        free = shutil.disk_usage(self._root).free
        if needed + _SPARE_BYTES > free:
            raise OSError(
                f"it needs {needed / 1e6:.3g} MB and leaves {_SPARE_BYTES / 1e6:.0f} spare, "
                f"and the disk of {self._root} has {free / 1e6:.3g} free"
            )
        partial.mkdir()
        self._table.save(partial)
        manifest = {
            "format_version": FORMAT_VERSION,
            "replay": self._config.replay,
            **{name: getattr(self._config, name) for name in tagged("in_saved_table")},
            "envs_per_actor": self._config.envs_per_actor,
            "run_id": self._run_id,
            "env_steps": env_steps,
            "crc32": _checksums(partial),
        }
        (partial / _MANIFEST).write_text(json.dumps(manifest))
        for path in (*partial.rglob("*"), partial):
            flush_to_disk(path)
        older = saved_folders(self._root)
        number = int(older[-1].name.rpartition("-")[2]) + 1 if older else 0
        partial.rename(self._root / f"replay-{number:06d}")
        flush_to_disk(self._root)
        for old in older:
            shutil.rmtree(old)


def usable_replay(
    root: Path, config: Config, run_id: str, say: Callable[[str], None] = notify
) -> Path | None:
    """The saved replay that a resumed run can start from. If there is none, says why."""
    folders = saved_folders(root)
    if not folders:
        say(f"No replay was saved. {REFILLS}")
        return None
    folder = folders[-1]
    try:
        manifest = read_manifest(folder)
        check_format_version(manifest["format_version"], folder)
        is_whole = manifest["crc32"].items() <= _checksums(folder).items()
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError):
        is_whole = False
    if not is_whole:
        say(f"{folder} is damaged or cut off. {REFILLS}")
        return None
    saved_id = manifest.get("run_id", run_of(run_id))
    if run_of(saved_id) != run_of(run_id):
        raise InputError(f"{folder} is the replay of another run. Move it, or use another run_dir.")
    if manifest["replay"] != config.replay:
        say(f"The saved replay is {manifest['replay']}, not {config.replay}. {REFILLS}")
        return None
    if saved_id != run_id:
        task = "environment or the rule" if config.start_from_rule else "environment"
        say(f"The settings or source of the {task} have changed since replay was saved. {REFILLS}")
        return None
    return folder


def read_manifest(folder: Path) -> dict[str, Any]:
    """What a saved replay says of itself: its table's settings, its run, and its checksums."""
    return json.loads((folder / _MANIFEST).read_bytes())


def saved_at_step(folder: Path) -> int | None:
    """The run's step at the save. None if a replay node made it, since that counts no steps."""
    return read_manifest(folder).get("env_steps")


def saved_folders(root: Path) -> list[Path]:
    """The saves under `root`, oldest first."""
    return sorted(root.glob("replay-" + "[0-9]" * 6))


def _checksums(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != _MANIFEST)
    return {str(path.relative_to(folder)): _checksum(path) for path in files}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
