"""Reads the `data` and `demonstrations` settings, whatever they name."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qfleet.config.logs import SHOWN
from qfleet.config.references import GIVEN_IN_PYTHON
from qfleet.config.settings import Config
from qfleet.envs import fitting
from qfleet.envs.adapting import in_environment
from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.spaces import make_spec
from qfleet.envs.spec import Spec
from qfleet.errors import InputError, import_extra, notify
from qfleet.logs import arrays
from qfleet.logs.episodes import Episode, read_episodes, recorded_spec
from qfleet.logs.formats import is_frame, is_table_file
from qfleet.logs.log import Log
from qfleet.system.tensors import DamagedFile

if TYPE_CHECKING:
    from qfleet.logs.rows import Rows

_FORMATS = ".csv, .tsv, .npz, .parquet, .xlsx, .jsonl, .safetensors (from `qfleet eval --record`)"


def load_demonstrations(
    source: Any, spec: Spec, layout: Mapping[str, Any] | None = None
) -> tuple[Episode, ...]:
    source = _opened(source, "demonstrations")
    if _is_table(source):
        source = _matched(source, spec, layout or {}).episodes()
    return _checked_episodes(source, spec, "demonstrations")


def load_new_log(config: Config, env: Spec | None) -> Log:
    """In the spaces that the log shows. With the spec of an environment, the policy can play."""
    source = _opened(config.data, "data")
    if not _is_table(source):
        return _of_episodes(source, env or _own_spec(source, config))
    if env and (env.has_images or env.actions.ends):  # Columns alone would not show that.
        return _matched(source, env, config.table_layout)
    rows = _rows(source, config.table_layout)
    from qfleet.logs.inference import inferred_log
    from qfleet.logs.leaks import refuse_outcomes

    log = inferred_log(rows, () if env else config.observation_keys, config.action_mask)
    if later := [name for name in rows.roles.of_next_step if name not in config.observation_keys]:
        notify(f"Read as what came next, and not as what was seen: {', '.join(later[:20])}.")
    if not env:
        if not config.observation_keys:  # Whoever names them vouches for them, as an env does.
            refuse_outcomes(rows, log)
        return log
    if bool(env.mask_source) != (MASK in log.observations):
        raise InputError(
            f"Of the environment and the log, only the {'first' if env.mask_source else 'second'} "
            f"says which actions are allowed. Give both an {MASK}, or set action_mask=none."
        )
    return dataclasses.replace(log, spec=in_environment(log.spec, env))


def load_log_for(
    spec: Spec, source: Any, layout: Mapping[str, Any], allows_other_actions: bool = False
) -> Log:
    """As a saved policy reads it."""
    if _is_table(source := _opened(source, "data")):
        shown = [column.name for column in spec.columns]
        return _matched(source, spec, {**layout, SHOWN: shown}, allows_other_actions)
    if spec.columns and not spec.fields[0].members:
        spec = in_environment(spec, _own_spec(source))
    return _of_episodes(source, spec)


def _opened(source: Any, setting: str) -> Any:
    """A name becomes a path, or else the arrays or the dataset that it names."""
    if not isinstance(source, str):
        return source
    if source == GIVEN_IN_PYTHON:
        kept = {"demonstrations": "demonstrations.safetensors", "data": "any data.parquet"}[setting]
        raise InputError(
            f"{setting} was given in Python, so a config file cannot name it. Give it again, or "
            f"name {kept} in the first run's directory."
        )
    path = Path(source).expanduser()
    if (path / "data/metadata.json").is_file():
        minari = import_extra("minari", "minari")
        _require_stated_spaces(path / "data", source)
        return minari.MinariDataset(path / "data")
    if path.exists():
        return arrays.npz_arrays(path) if path.suffix.lower() == ".npz" else path
    if is_table_file(path) or path.suffix.lower() in (".npz", ".safetensors"):
        raise InputError(f"{setting} names {path}, and there is no such file.")
    return _minari_dataset(source, setting)


def _is_table(source: Any) -> bool:
    return is_frame(source) or (
        isinstance(source, Path) and (source.is_dir() or is_table_file(source))
    )


def _rows(source: Any, layout: Mapping[str, Any]) -> "Rows":
    import_extra("pyarrow", "data")
    from qfleet.logs.rows import Rows

    return Rows(source, layout)


def _matched(
    source: Any, spec: Spec, layout: Mapping[str, Any], allows_others: bool = False
) -> Log:
    rows = _rows(source, layout)
    from qfleet.logs.matching import matched_log

    try:
        return matched_log(rows, spec, allows_others)
    except SpecError as error:
        raise InputError(f"{rows.table.name} does not fit the environment: {error}") from None


def _of_episodes(source: Any, spec: Spec) -> Log:
    if spec.agents or spec.players:
        raise InputError("A log is of one player's episodes, not of a team or of self-play.")
    return Log.of_episodes(_checked_episodes(source, spec, "data"), spec)


def _own_spec(source: Any, config: Config | None = None) -> Spec:
    if isinstance(source, Path):
        spec = _recording(recorded_spec, source)
        return dataclasses.replace(spec, actions=dataclasses.replace(spec.actions, branched=False))
    if not hasattr(source, "observation_space"):
        raise InputError("Bare arrays do not say what their spaces are. Give env too, or a table.")
    keys, bins = (config.observation_keys, config.action_bins) if config else ((), None)
    infos = next((episode.infos for episode in source), None) or {}
    spaces = source.observation_space, source.action_space
    return fitting.packed(make_spec(*spaces, infos, keys, bins=bins))


def _checked_episodes(source: Any, spec: Spec, setting: str) -> tuple[Episode, ...]:
    episodes: list[Episode] = []
    try:
        for episode in _episodes(source, spec):
            arrays.check_actions(episode, spec)
            episodes.append(episode)
    except SpecError as error:
        raise InputError(
            f"The {setting} do not fit the environment, in episode {len(episodes)}: {error}"
        ) from None
    if not episodes:
        raise InputError(f"The {setting} hold no episode.")
    return tuple(episodes)


def _episodes(source: Any, spec: Spec) -> Iterable[Episode]:
    if isinstance(source, Path):
        return _recording(read_episodes, source, spec)
    if spec.agents:
        raise InputError("A team takes only demonstrations from `qfleet eval --record`.")
    if isinstance(source, Mapping):
        return arrays.of_transitions(source, spec)
    if spec.has_images and getattr(getattr(source, "storage", None), "jpeg_encoding", False):
        notify("This Minari dataset keeps large images as JPEG, so they differ from the true ones.")
    return (
        x if isinstance(x, Episode) else arrays.of_episode(arrays.as_mapping(x), spec)
        for x in source
    )


def _recording(read: Any, path: Path, *arguments: Any) -> Any:
    try:
        return read(path, *arguments)
    except DamagedFile:
        if path.suffix.lower() == ".safetensors":
            raise
    raise InputError(
        f"{path} is in no format that qfleet reads episodes from. Those are {_FORMATS}, a folder "
        "of tables, and a Minari dataset's id."
    )


def _require_stated_spaces(folder: Path, name: str) -> None:
    """Without them, Minari makes the environment that the dataset names, which may be any code."""
    from minari.dataset.minari_storage import MinariStorage

    if not (folder / "metadata.json").is_file():
        return
    try:
        metadata = MinariStorage.read_raw_metadata(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {folder / 'metadata.json'}: {error}.") from None
    if not all(key in metadata for key in ("observation_space", "action_space")):
        raise InputError(
            f"The Minari dataset {name} does not state its spaces, so Minari would run the code "
            "that it names. If you trust it, open it with Minari and pass that in Python."
        )


def _minari_dataset(name: str, setting: str) -> Any:
    lead = f"{setting} is {name!r}, which is no file"
    try:
        import minari
        from minari.storage import get_dataset_path

        _require_stated_spaces(get_dataset_path(name) / "data", name)
        return minari.load_dataset(name)
    except ImportError as error:
        raise InputError(
            f'{lead}. For a Minari dataset, install the minari extra: pip install ".[minari]" in '
            f"a checkout of qfleet ({error})."
        ) from None
    except InputError:
        raise
    except (OSError, ValueError, KeyError, AssertionError) as error:
        if isinstance(error, FileNotFoundError) and "not found locally" in str(error):
            raise InputError(
                f"{lead}, and no Minari dataset on this machine. See `minari download`."
            ) from None
        raise InputError(f"{lead}, and Minari cannot read it ({error}).") from None
