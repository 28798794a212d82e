"""The old signatures of `trained_episodes.py`, until their callers have switched."""

from typing import Any

from qfleet.logs import trained_episodes
from qfleet.runs.directory import RunDirectory

training_episodes = trained_episodes.training_episodes
run_of = RunDirectory.of_policy


def resumed_training_episodes(directory: Any, log: Any) -> Any:
    return trained_episodes.resumed_training_episodes(directory.trained_episodes, log)


def note_training(directory: Any, log: Any, episodes: Any, inherited: Any) -> None:
    trained_episodes.note_training(directory.trained_episodes, log, episodes, inherited)


def records_in(directory: Any) -> Any:
    return trained_episodes.records_beside(directory.trained_episodes)
