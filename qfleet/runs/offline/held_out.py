"""The episodes that training never sees, on which a policy can be judged fairly."""

import numpy as np

from qfleet.data.log import Log
from qfleet.data.tensors import read_tensors, write_tensors
from qfleet.estimators.worth import FEWEST_EPISODES
from qfleet.runs.directory import RunDirectory

_SHARE, _MOST_ROWS = 0.2, 200_000
_SAME_LOG = 0.9  # A smaller overlap is chance: short episodes of another log may be just alike.


def training_episodes(log: Log) -> np.ndarray:
    """Chosen by their contents, so that neither the order of rows nor the seed changes them."""
    order = np.argsort(log.fingerprints, kind="stable")
    fitting = np.diff(log.starts)[order].cumsum().searchsorted(_MOST_ROWS)
    count = min(int(_SHARE * len(log)), int(fitting))
    return np.sort(order[count if count >= FEWEST_EPISODES else 0 :])


def note_training(directory: RunDirectory, log: Log, episodes: np.ndarray) -> None:
    arrays = {"fingerprints": log.fingerprints[episodes]}
    write_tensors(directory.trained_episodes, arrays, {"checksum": log.checksum})


def is_same_log(directory: RunDirectory, log: Log) -> bool:
    path = directory.trained_episodes
    return not path.exists() or read_tensors(path).about["checksum"] == log.checksum


def unseen_episodes(directory: RunDirectory, log: Log) -> np.ndarray:
    """Those that the run did not train on, in its own log, a part of it or one that has grown."""
    if directory.trained_episodes.exists():
        trained = read_tensors(directory.trained_episodes).arrays["fingerprints"]
        is_seen = np.isin(log.fingerprints, trained)
        if is_seen.sum() >= _SAME_LOG * min(len(trained), (1 - _SHARE) * len(log)):
            return (~is_seen).nonzero()[0]
    return np.arange(len(log))
