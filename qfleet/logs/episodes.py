"""A demonstrated episode, and the file that holds several."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from qfleet.envs.arrays import MASK
from qfleet.envs.masks import from_array
from qfleet.envs.spec import PRESENT, Observation, Spec
from qfleet.errors import InputError
from qfleet.system.tensors import TensorFile, read_tensors, write_tensors


class Episode(NamedTuple):
    observations: Observation  # One more than there are steps.
    actions: np.ndarray  # In the environment's own form.
    rewards: np.ndarray
    discounts: np.ndarray  # 0 where the step terminated. Gamma is not in them.


def write_episodes(path: Path, episodes: Sequence[Episode], spec: Spec) -> None:
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *episodes)._asdict()
    joined["lengths"] = np.array([len(episode.rewards) for episode in episodes])
    write_tensors(path, joined, {"spec": dataclasses.asdict(spec)})


def recorded_spec(path: Path) -> Spec:
    return Spec.from_json(_recording(path).about["spec"])


def read_episodes(path: Path, spec: Spec) -> list[Episode]:
    file = _recording(path)
    recorded = Spec.from_json(file.about["spec"])
    # Actions are judged by their values, so that any agent's recording serves.
    if difference := dataclasses.replace(recorded, actions=spec.actions).difference_from(spec):
        raise InputError(f"{path} was recorded in another environment: {difference}.")
    observations = {name: file.arrays[f"observations/{name}"] for name in recorded.arrays()}
    if dataclasses.asdict(recorded)["fields"] != dataclasses.asdict(spec)["fields"]:
        observations = _read_again(observations, recorded, spec)
    if spec.mask_source:
        masks = observations[MASK]
        if recorded.actions.branched and not spec.actions.branched:
            joint = dataclasses.replace(recorded.actions, branched=False)
            each = from_array(joint, masks.reshape(-1, *masks.shape[-2:]), "dimensions")
            masks = each.reshape(*masks.shape[:-2], -1)
        if masks.shape[1:] != spec.choices:
            raise InputError(f"{path} was recorded with an {MASK} of another shape.")
        observations[MASK] = masks
    observations.pop(PRESENT, None)
    if spec.marks_absence:  # Older recordings do not say who has left.
        everyone = np.ones(observations[spec.fields[0].name].shape[:2], bool)
        observations[PRESENT] = file.arrays.get(f"observations/{PRESENT}", everyone)
    episodes, start = [], 0
    for index, length in enumerate(file.arrays["lengths"].tolist()):
        shown = {name: x[start + index :][: length + 1] for name, x in observations.items()}
        steps = (file.arrays[name][start:][:length] for name in Episode._fields[1:])
        episodes.append(Episode(shown, *steps))
        start += length
    return episodes


def _recording(path: Path) -> TensorFile:
    if "lengths" not in (file := read_tensors(path)).arrays:
        raise InputError(f"{path} holds no demonstrations. Write some with `qfleet eval --record`.")
    return file


def _read_again(observations: Observation, recorded: Spec, spec: Spec) -> Observation:
    """The run that recorded them may have packed or centred their fields in another way."""
    leading = next(iter(observations.values())).shape[: 1 + bool(spec.agents)]
    nest = recorded.nest(
        {n: x.reshape(-1, *x.shape[len(leading) :]) for n, x in observations.items()}
    )
    fields = {
        field.name: field.batch(nest).reshape(*leading, *field.shape) for field in spec.fields
    }
    return fields | {MASK: observations[MASK]} if spec.mask_source else fields
