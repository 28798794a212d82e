"""The episodes that a policy has never seen, on which it can be judged fairly."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qfleet.errors import InputError
from qfleet.logs.estimators.worth import FEWEST_EPISODES
from qfleet.logs.log import Log
from qfleet.logs.trained import TrainedEpisodes, read_trained
from qfleet.runs.directory import RunDirectory
from qfleet.system.files import write_atomically

_SHARE, _MOST_ROWS = 0.2, 200_000


def training_episodes(log: Log, inherited: Sequence[Path] = ()) -> np.ndarray:
    """Drawn by their contents, so that neither names, the order of rows nor the seed changes them.

    `inherited` are the records of the policy that training starts from.
    """
    fair = (log.is_whole & ~is_trained(log, inherited)).nonzero()[0]
    order = fair[np.argsort(log.lots[fair])]
    fitting = np.diff(log.starts)[order].cumsum().searchsorted(_MOST_ROWS)
    count = min(int(_SHARE * len(log)), int(fitting))
    return np.setdiff1d(np.arange(len(log)), order[: count if count >= FEWEST_EPISODES else 0])


def resumed_training_episodes(directory: RunDirectory, log: Log) -> np.ndarray | None:
    """Those that the run has trained on so far. None if it has not begun."""
    if not directory.trained_episodes.exists():
        return None
    record = read_trained(directory.trained_episodes)
    if not record.is_of(log):
        if not log.is_whole.any():
            raise InputError(
                "The data are loose transitions, and not the episodes that the run has trained on. "
                "If it took each row to follow the last, and that is so, leave the next_ columns "
                "out by --columns ignore=NAME. Or else start a new run."
            )
        raise InputError(
            "The data are no longer those that the run has trained on. Name the first log by "
            "data, or start a new run on this one with init_from."
        )
    return record.found_in_own(log).nonzero()[0]


def note_training(
    directory: RunDirectory, log: Log, episodes: np.ndarray, inherited: Sequence[Path]
) -> None:
    path = directory.trained_episodes
    for number, record in enumerate(inherited, 1):
        write_atomically(path.with_stem(f"{path.stem}-{number}"), record.read_bytes())
    TrainedEpisodes.of(log, episodes).write(path)


def run_of(policy: str | Path) -> RunDirectory:
    """The directory that holds a policy, which is named by that or by its file."""
    named = RunDirectory(policy)
    if not named.path.is_file():
        return named
    folder = named.path.resolve().parent
    return RunDirectory(folder.parent if folder.name == named.checkpoints.name else folder)


def records_in(directory: RunDirectory) -> list[Path]:
    """Of the episodes that its run trained on, and those that it started from."""
    path = directory.trained_episodes
    return sorted(directory.path.glob(f"{path.stem}*{path.suffix}"))


def is_trained(log: Log, records: Sequence[Path]) -> np.ndarray:
    """For each episode."""
    found = np.zeros(len(log), bool)
    for path in records:
        found |= read_trained(path).found_in(log)
    return found
