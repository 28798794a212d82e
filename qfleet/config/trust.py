"""Keeps a stored config from running code that its user has not named or agreed to.

Who owns a file proves nothing, since an unpacked archive belongs to its user. So what a user's own
runs name is noted outside them, where someone else's run directory cannot have brought it.
"""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from qfleet.config import references
from qfleet.config.references import file_of, find_definition, find_module, is_environment_class
from qfleet.config.settings import GENERAL
from qfleet.config.stored import secrets_in
from qfleet.errors import InputError, by_caller, spell_setting


def _naming_code(*uses: str) -> tuple[str, ...]:
    return tuple(name for name, declared in GENERAL.items() if declared.names_code in uses)


# The settings whose code each use of a stored run may reach.
OF_A_POLICY = _naming_code("policy")
OF_PLAY = _naming_code("policy", "play")
OF_TRAINING = _naming_code("policy", "play", "training")

_LIBRARIES_WITH_IDS = ("ale_py", "envpool", "jumanji", "pgx")
_OF_MODULES = (".py", ".pyc", ".so")
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_ID = r"[\w/.-]+-v\d+"
_NAME_OF_A_MASK = re.compile(r"mask|legal|valid(?!at)|allowed|avail|^auto$", re.IGNORECASE)


def remember(settings: Mapping[str, Any]) -> None:
    """Notes that the user has run what these stored settings name."""
    if not any(_named_by(name, settings) for name in OF_TRAINING):
        return
    for folder in _record_folders():
        with contextlib.suppress(OSError):  # At worst, the user is asked to name it again.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / _fingerprint(settings)).touch()


def require_agreed_file(
    file: Path, stored: Mapping[str, Any], given: Mapping[str, Any], is_stored: bool
) -> None:
    """Checks a config file that is named to `train`, if a run wrote it or holds it.

    One that a person wrote is trusted, as their script would be.
    """
    is_in_a_run = file.name in ("config.toml", "best.toml") and _holds_a_run(file.parent)
    if is_in_a_run or is_stored:
        # A run's config that was copied into a project has not brought the code around it.
        run = file.parent if is_in_a_run else None
        require_agreement(file, stored, given, OF_TRAINING, run)


def require_agreement(
    file: Path,
    stored: Mapping[str, Any],
    given: Mapping[str, Any],
    used: Collection[str],
    run: Path | None,
) -> None:
    """Refuses what `file` names in the `used` settings, unless the user's `given` replace it.

    Code in the directory `run` is not the user's, even if that is the working directory. Nor is a
    package that holds `run`.
    """
    left = {name: value for name, value in stored.items() if name not in given}
    keywords = stored.get("env_kwargs", {})
    left["env_kwargs"] = {k: x for k, x in keywords.items() if k not in given.get("env_kwargs", {})}
    left["launch"] = given.get("launch", stored.get("launch"))
    named = {name: _named_by(name, left) for name in used}
    if not any(named.values()) or _is_remembered(stored):
        return
    doubtful = [name for name in named if not all(_is_safe(name, x, run) for x in named[name])]
    if doubtful:
        raise _refusal(file, doubtful, left)


def _holds_a_run(folder: Path) -> bool:
    """Whether a folder holds a run, the runs of several seeds, or those of a search."""
    signs = ("policy.safetensors", "metrics.jsonl", "checkpoints/learner-*.safetensors")
    if (folder / "config.toml").exists() and any(any(folder.glob(sign)) for sign in signs):
        return True
    return (folder / "study.log").exists() or any(folder.glob("seed-*/config.toml"))


def _named_by(name: str, settings: Mapping[str, Any]) -> list[str]:
    """What qfleet, or an environment, may import, call or connect to because of that setting."""
    value = settings.get(name)
    if value is None:
        return []
    if name == "env_kwargs":
        return [text for text in secrets_in(value) if _may_name_code(text)]
    if name == "action_mask":  # It may be any method of the environment.
        return [] if _NAME_OF_A_MASK.search(value) else [value]
    if name == "address":  # A cluster sends pickles.
        return [value] if settings.get("launch") == "ray" and value not in ("auto", "local") else []
    return [text for text in (value if name == "wrappers" else [value]) if ":" in text]


def _may_name_code(text: str) -> bool:
    """Whether a keyword's text leads to a module. Many environments import what one names."""
    found = re.match(r"(\w+)[.:][\w.:/-]+$", text)
    if not found or "://" in text:
        return False
    return find_module(found[1]) is not None


def _is_safe(setting: str, reference: str, run: Path | None) -> bool:
    """Whether it is an environment's class, an id in a known library, or the user's own code."""
    if setting in ("action_mask", "address"):
        return False
    here = Path.cwd()
    if _is_within_a_run(here, run):
        if any(path.suffix in _OF_MODULES for path in here.rglob("*")):
            return False  # Any import might then find what came with the run.
    elif setting == "env_kwargs" and os.path.exists(reference):
        return True  # A file such as `random.csv`.
    if ":" not in reference:
        reference = ":".join(reference.rsplit(".", 1))
    module, _, name = reference.partition(":")
    if not re.fullmatch(_DOTTED, module):
        return False
    if setting == "env" and module in _LIBRARIES_WITH_IDS and "." not in name:
        return not callable(getattr(references.import_module(module), name, None))
    file = file_of(module)
    if file is None or _is_within_a_run(file.parent, run) or _package_holds(module, run):
        return False
    if setting == "env" and re.fullmatch(_ID, name):  # The module is only imported.
        return _is_in_working_directory(module)
    definition = find_definition(module, name)
    if definition is None:
        return False
    is_users = _is_in_working_directory(module) and _is_in_working_directory(definition.module)
    return is_users or is_environment_class(definition)


def _is_in_working_directory(module: str) -> bool:
    """Whether a module lies there under its own name, and not in a virtual environment there."""
    file, place = file_of(module), Path(*module.split(".")).resolve()
    return file is not None and file.resolve() in (place.with_suffix(".py"), place / "__init__.py")


def _package_holds(module: str, run: Path | None) -> bool:
    """Whether `run` is in the subfolder of the working directory that the module's name leads to.

    Then both may have come out of one archive, and so may any link on the way to `run`.
    """
    if run is None:
        return False
    package = Path(module.partition(".")[0]).resolve()
    way = Path(os.path.abspath(run))
    return any(
        folder.resolve() == package for folder in (way, *way.parents, *run.resolve().parents)
    )


def _is_within_a_run(folder: Path, run: Path | None) -> bool:
    here = Path.cwd()
    for each in (folder, *folder.parents):
        if run is not None and each.resolve() == run.resolve():
            return True
        if each.is_relative_to(here) and _holds_a_run(each):
            return True
    return False


def _refusal(file: Path, names: list[str], settings: Mapping[str, Any]) -> InputError:
    spelled = []
    for name in names:
        value = settings[name]
        if name == "env_kwargs":  # Their values are never printed.
            value = {key: "VALUE" for key in value if _named_by(name, {name: {key: value[key]}})}
        elif name == "wrappers":
            value = list(value)
        spelled.append(spell_setting(name, value))
    to_give = by_caller(command=" ".join(spelled), python=", ".join(spelled))
    advice = ""
    if "env_kwargs" in names:
        advice = " Each VALUE is in the file."
    elif "env" in names and settings["env_kwargs"]:
        advice = " First read the file's env_kwargs, with which env will be called."
    return InputError(
        f"{file} names code to run, and there is no record that you have trained with it. "
        f"If you trust it, name it yourself: {to_give}.{advice}"
    )


def _is_remembered(settings: Mapping[str, Any]) -> bool:
    for folder in _record_folders():
        with contextlib.suppress(OSError):
            if (folder / _fingerprint(settings)).lstat().st_uid == os.getuid():
                return True
    return False


def _fingerprint(settings: Mapping[str, Any]) -> str:
    """A digest of the code that is named, and of the keywords, on which its safety depends."""
    named = {name: settings[name] for name in OF_TRAINING if settings.get(name)}
    return hashlib.sha256(json.dumps(named, sort_keys=True, default=str).encode()).hexdigest()


def _record_folders() -> list[Path]:
    """Where records are kept: in the home or, as that may be read-only, a temporary folder."""
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    usual = state / "qfleet" / "trusted"
    nearest = next(folder for folder in (usual, *usual.parents) if os.path.exists(folder))
    if usual.is_absolute() and os.access(nearest, os.W_OK | os.X_OK):
        return [usual]
    spare = Path(tempfile.gettempdir()) / f"qfleet-trusted-{os.getuid()}"
    return [usual, spare] if usual.is_absolute() else [spare]
