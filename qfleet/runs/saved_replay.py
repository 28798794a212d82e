"""Replay on disk: one folder beside the learner's checkpoints, replaced as a whole."""

import dataclasses
import json
import re
import shutil
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from qfleet.config.settings import Config
from qfleet.errors import InputError, notify
from qfleet.replay.table import Saveable
from qfleet.runs.task_identity import run_of
from qfleet.system.files import flush_to_disk
from qfleet.version import FORMAT_VERSION, check_format_version

_MANIFEST = "manifest.json"
_BUILT_INTO_REVERB = ("max_replay_size", "priority_exponent")
_SHARE_OF_TIME = 0.02
_SPARE_BYTES = 64 * 2**20  # Left free, so that replay never crowds out a learner's checkpoint.


class ReplaySaver:
    def __init__(self, root: Path, config: Config, table: Saveable, run_id: str) -> None:
        self._root = root
        self._run_id = run_id
        self._config = config
        self._table = table
        self._not_before = 0.0
        self._has_warned = False

    @property
    def is_due(self) -> bool:
        """Periodic saves may take only a small share of the run's time."""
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
        if needed + _SPARE_BYTES > (free := shutil.disk_usage(self._root).free):
            raise OSError(
                f"it needs {needed / 1e6:.3g} MB and leaves {_SPARE_BYTES / 1e6:.0f} spare, "
                f"and the disk of {self._root} has {free / 1e6:.3g} free"
            )
        partial.mkdir()
        self._table.save(partial)
        manifest = {
            "format_version": FORMAT_VERSION,
            **{name: getattr(self._config, name) for name in ("replay", *_BUILT_INTO_REVERB)},
            "envs_per_actor": self._config.envs_per_actor,
            "run_id": self._run_id,
            "env_steps": env_steps,
            "crc32": _checksums(partial),
        }
        (partial / _MANIFEST).write_text(json.dumps(manifest))
        for path in (*partial.rglob("*"), partial):
            flush_to_disk(path)
        older = _oldest_first(self._root)
        number = int(older[-1].name.rpartition("-")[2]) + 1 if older else 0
        partial.rename(self._root / f"replay-{number:06d}")
        flush_to_disk(self._root)
        for old in older:
            shutil.rmtree(old)


def usable_replay(
    root: Path, config: Config, run_id: str, say: Callable[[str], None] = notify
) -> Path | None:
    """The saved replay that a resumed run can start from. If there is none, says why."""
    refills = "The learner is kept; the table refills before learning goes on."
    folders = _oldest_first(root)
    if not folders:
        say(f"No replay was saved. {refills}")
        return None
    folder = folders[-1]
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        check_format_version(manifest["format_version"], folder)
        is_whole = manifest["crc32"].items() <= _checksums(folder).items()
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError):
        is_whole = False
    if not is_whole:
        say(f"{folder} is damaged or cut off. {refills}")
        return None
    saved_id = manifest.get("run_id", run_of(run_id))
    if run_of(saved_id) != run_of(run_id):
        raise InputError(f"{folder} is the replay of another run. Move it, or use another run_dir.")
    if manifest["replay"] != config.replay:
        say(f"The saved replay is {manifest['replay']}, not {config.replay}. {refills}")
        return None
    if saved_id != run_id:
        say(f"The environment's settings or source have changed since replay was saved. {refills}")
        return None
    if config.replay == "flashbax" and manifest["envs_per_actor"] != config.envs_per_actor:
        say(f"The saved replay has rows for {manifest['envs_per_actor']} environments. {refills}")
        return None
    for name in _BUILT_INTO_REVERB if config.replay == "reverb" else ():
        if manifest[name] != getattr(config, name):
            raise InputError(
                f"Reverb restores a table only with the {name} it was saved with "
                f"({manifest[name]}). Keep that, or move {folder} away so that the table refills."
            )
    return folder


def shard_folder(root: Path, index: int, shards: int) -> Path:
    """A lone shard saves where a local run does, so either can resume the other."""
    return root if shards == 1 else root / f"shard-{index}-of-{shards}"


def shard_config(config: Config, shards: int) -> Config:
    capacity, steps = -(-config.max_replay_size // shards), -(-config.steps // shards)
    return dataclasses.replace(config, max_replay_size=capacity, min_replay_size=1, steps=steps)


def saved_shards(root: Path) -> int:
    """Into how many shards replay was split when it was last saved."""
    saves = [(path.stat().st_mtime, 1) for path in _oldest_first(root)]
    for folder in root.glob("shard-*"):
        if name := re.fullmatch(r"shard-\d+-of-([1-9]\d{0,2})", folder.name):
            saves += [(path.stat().st_mtime, int(name[1])) for path in _oldest_first(folder)]
    return max(saves, default=(0, 1))[1]


def read_manifest(folder: Path) -> dict:
    return json.loads((folder / _MANIFEST).read_bytes())


def saved_folders(root: Path) -> list[Path]:
    return _oldest_first(root)


def saved_at_step(folder: Path) -> int | None:
    """A replay node does not know."""
    return json.loads((folder / _MANIFEST).read_bytes()).get("env_steps")


def holds_replay(root: Path) -> bool:
    return bool(_oldest_first(root))


def _oldest_first(root: Path) -> list[Path]:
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
