"""Reads the `data` and `demonstrations` settings, whatever they name.

A source is a table (a file, a folder of files or a data frame), a recording, a Minari dataset, or
named arrays. The modules that read tables are imported late, since they need the `data` extra.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qfleet.config.references import GIVEN_IN_PYTHON
from qfleet.config.settings import Config
from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.spaces import make_spec, packed
from qfleet.envs.spec import Spec
from qfleet.envs.table_observations import in_environment
from qfleet.errors import InputError, import_extra, notify, spell_command, spell_setting
from qfleet.logs.cell_values import name_key
from qfleet.logs.episodes import (
    Episode,
    check_actions,
    episode_of_arrays,
    episodes_of_transitions,
    npz_arrays,
    read_episodes,
    recorded_spec,
)
from qfleet.logs.formats import FORMATS, format_of, is_frame
from qfleet.logs.log import Log
from qfleet.logs.table_layout import Roles, TableLayout
from qfleet.system.tensors import DamagedFile

if TYPE_CHECKING:
    from qfleet.logs.episode_rows import EpisodeRows

_ARRAYS, _RECORDING = ".npz", ".safetensors"
_NO_LAYOUT = TableLayout()


def read_log(config: Config, env: Spec | None = None) -> Log:
    """The log in `config.data`, with the `Spec` that it shows.

    Given the spec of an environment, the log's spec is one with which a policy can play there.
    """
    source = _opened(config.data, "data")
    if not _is_table(source):
        return _log_of_episodes(source, env or _own_spec(source, config))
    rows = _episode_rows(source, TableLayout.of(config))
    if env and (env.has_images or env.actions.ends):  # Columns alone would not show that.
        return _in_given_spaces(rows, env)
    return _in_inferred_spaces(rows, config, env)


def read_log_for(
    spec: Spec,
    source: Any,
    layout: TableLayout = _NO_LAYOUT,
    *,
    trusts_order: bool = False,
    allows_other_actions: bool = False,
    allows_missing_columns: bool = False,
) -> Log:
    """A log as the saved policy with this spec reads it.

    `trusts_order` takes rows as they stand even if their order is in doubt, as for a run that has
    trained on them. `allows_other_actions` gives -1 for an action that the policy lacks.
    `allows_missing_columns` is for a layout that was given for another table: see `Roles`.
    """
    source = _opened(source, "data")
    if _is_table(source):
        columns = [column.name for column in spec.columns]
        rows = _episode_rows(source, layout, columns, trusts_order, allows_missing_columns)
        return _in_given_spaces(rows, spec, allows_other_actions)
    if spec.columns and not spec.fields[0].members:
        spec = in_environment(spec, _own_spec(source))
    return _log_of_episodes(source, spec)


def read_demonstrations(
    source: Any, spec: Spec, layout: TableLayout = _NO_LAYOUT
) -> tuple[Episode, ...]:
    """The episodes in a source, checked against an environment's spec."""
    source = _opened(source, "demonstrations")
    if _is_table(source):
        source = _in_given_spaces(_episode_rows(source, layout), spec).episodes()
    return _checked_episodes(source, spec, "demonstrations")


def _episode_rows(
    source: Any,
    layout: TableLayout,
    policy_columns: Sequence[str] | None = None,
    trusts_order: bool = False,
    allows_missing_columns: bool = False,
) -> "EpisodeRows":
    """Reads a table's cells, gives its columns their roles, and makes episodes of its rows."""
    import_extra("pyarrow", "data")
    from qfleet.logs.episode_rows import EpisodeRows
    from qfleet.logs.log_table import LogTable

    as_text = {name_key(name) for name in layout.names_to_keep_as_text}
    table = LogTable(source, layout.name_for("reward"), as_text, layout.decimal_mark)
    roles = Roles(table, layout, policy_columns, allows_missing_columns)
    return EpisodeRows(table, roles, layout, trusts_order)


def _in_inferred_spaces(rows: "EpisodeRows", config: Config, env: Spec | None) -> Log:
    from qfleet.logs.leaks import refuse_outcomes
    from qfleet.logs.table_spaces import inferred_log

    log = inferred_log(rows, () if env else config.observation_keys, config.action_mask)
    later = [name for name in rows.roles.of_next_step if name not in config.observation_keys]
    if later:
        notify(f"Read as what came next, and not as what was seen: {', '.join(later[:20])}.")
    if not env:
        if not config.observation_keys:  # Whoever names them vouches for them, as an env does.
            refuse_outcomes(rows, log)
        return log
    if bool(env.mask_source) != (MASK in log.observations):
        raise InputError(
            f"Of the environment and the log, only the {'first' if env.mask_source else 'second'} "
            f"says which actions are allowed. Give both an {MASK}, or set "
            f"{spell_setting('action_mask', None)}."
        )
    return dataclasses.replace(log, spec=in_environment(log.spec, env))


def _in_given_spaces(rows: "EpisodeRows", spec: Spec, allows_other_actions: bool = False) -> Log:
    from qfleet.logs.table_spaces import matched_log

    try:
        return matched_log(rows, spec, allows_other_actions)
    except SpecError as error:
        raise InputError(f"{rows.table.name} does not fit the environment: {error}") from None


def _opened(source: Any, setting: str) -> Any:
    """The source itself, or for a name the path, the arrays or the Minari dataset that it names."""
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
        return npz_arrays(path) if path.suffix.lower() == _ARRAYS else path
    if format_of(path) or path.suffix.lower() in (_ARRAYS, _RECORDING):
        raise InputError(f"{setting} names {path}, and there is no such file.")
    return _minari_dataset(source, setting)


def _is_table(source: Any) -> bool:
    if isinstance(source, Path):
        return source.is_dir() or format_of(source) is not None
    return is_frame(source)


def _log_of_episodes(source: Any, spec: Spec) -> Log:
    if spec.agents or spec.players:
        raise InputError("A log is of one player's episodes, not of a team or of self-play.")
    return Log.of_episodes(_checked_episodes(source, spec, "data"), spec)


def _own_spec(source: Any, config: Config | None = None) -> Spec:
    """The spec that a recording or a Minari dataset states."""
    if isinstance(source, Path):
        with _as_recording(source):
            spec = recorded_spec(source)
        return dataclasses.replace(spec, actions=dataclasses.replace(spec.actions, branched=False))
    if not hasattr(source, "observation_space"):
        raise InputError("Bare arrays do not say what their spaces are. Give env too, or a table.")
    keys, bins = (config.observation_keys, config.action_bins) if config else ((), None)
    infos = next((episode.infos for episode in source), None) or {}
    spaces = source.observation_space, source.action_space
    return packed(make_spec(*spaces, infos, keys, bins=bins))


def _checked_episodes(source: Any, spec: Spec, setting: str) -> tuple[Episode, ...]:
    episodes: list[Episode] = []
    try:
        for episode in _episodes(source, spec):
            check_actions(episode, spec)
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
        with _as_recording(source):
            return read_episodes(source, spec)
    if spec.agents:
        raise InputError(f"A team takes only demonstrations from {_recording_command()}.")
    if isinstance(source, Mapping):
        return episodes_of_transitions(source, spec)
    if spec.has_images and getattr(getattr(source, "storage", None), "jpeg_encoding", False):
        notify("This Minari dataset keeps large images as JPEG, so they differ from the true ones.")
    return (_as_episode(each, spec) for each in source)


def _as_episode(given: Any, spec: Spec) -> Episode:
    """One item of a list of episodes: an `Episode`, a dict of arrays, or Minari's own object."""
    if isinstance(given, Episode):
        return given
    arrays = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
    return episode_of_arrays(arrays, spec)


@contextlib.contextmanager
def _as_recording(path: Path) -> Iterator[None]:
    """Refuses with the list of formats if a file of an unknown suffix is no recording either."""
    try:
        yield
    except DamagedFile:
        if path.suffix.lower() == _RECORDING:
            raise
        tables = ", ".join(suffix for each in FORMATS for suffix in each.suffixes)
        raise InputError(
            f"{path} is in no format that qfleet reads episodes from. Those are {tables}, "
            f"{_ARRAYS}, {_RECORDING} (from {_recording_command()}), a folder of tables, and a "
            "Minari dataset's id."
        ) from None


def _recording_command() -> str:
    return spell_command("eval", "RUN_DIR", record="FILE")


def _require_stated_spaces(folder: Path, name: str) -> None:
    """Refuses a Minari dataset that does not state its spaces.

    Minari would make the environment that the dataset names, which may be any code.
    """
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
