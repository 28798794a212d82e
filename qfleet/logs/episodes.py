"""Whole episodes from the sources that are no tables: recordings, and named arrays.

A recording is the file that evaluation writes when it is asked to record. Named arrays are in
Minari's form, or have a row for each step, as a .npz file does.
"""

import dataclasses
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from qfleet.envs.actions import from_array
from qfleet.envs.arrays import MASK, SpecError, as_batch
from qfleet.envs.batched import Step
from qfleet.envs.spec import PRESENT, Observation, Spec
from qfleet.errors import InputError, spell_command
from qfleet.system.tensors import TensorFile, read_tensors, write_tensors


class Episode(NamedTuple):
    """One whole episode, as demonstrations and recordings hold it."""

    observations: Observation  # One more than there are steps.
    actions: np.ndarray  # In the environment's own form.
    rewards: np.ndarray
    discounts: np.ndarray  # 0 where the step terminated. Gamma is not in them.


def check_actions(episode: Episode, spec: Spec) -> None:
    """Refuses an action that is outside the space, or that its mask forbids."""
    indices = spec.encode(episode.actions)
    if spec.mask_source:
        masks = episode.observations[MASK][:-1]
        allowed = np.take_along_axis(masks, indices[..., None], axis=-1)[..., 0]
        if (masks.any(axis=-1) & ~allowed).any():
            raise SpecError(f"actions holds one that its {MASK} forbids.")


class Recorder:
    """A listener of the acting loop that keeps the episodes that are played.

    Like the evaluator, it counts only each environment's first episode of a round.
    """

    def __init__(self, spec: Spec, count: int) -> None:
        self._spec, self._count = spec, count
        self._logs: list[tuple[list[Observation], list[tuple[np.ndarray, ...]]]] = []

    def restart(self, first: Observation) -> None:
        self._playing = np.ones(self._count, bool)
        self._logs += [([self._row(first, index)], []) for index in range(self._count)]

    def add(self, actions: np.ndarray, step: Step, *_: Any) -> None:
        own = self._spec.actions.decode(actions)
        for index in self._playing.nonzero()[0]:
            observations, steps = self._logs[index - self._count]  # Of the latest round.
            if step.ended[index] and step.final_observation:
                observations.append(self._row(step.final_observation, step.ended[:index].sum()))
            else:
                observations.append(self._row(step.observation, index))
            steps.append((own[index], step.reward[index], step.discount[index]))
        self._playing &= ~step.ended

    def episodes(self, count: int) -> list[Episode]:
        def stacked(rows: list[Any]) -> Any:
            return jax.tree.map(lambda *parts: np.stack(parts), *rows)

        return [Episode(stacked(shown), *stacked(steps)) for shown, steps in self._logs[:count]]

    def _row(self, observation: Observation, index: Any) -> Observation:
        return {name: observation[name][index].copy() for name in self._spec.arrays()}


def write_episodes(path: Path, episodes: Sequence[Episode], spec: Spec) -> None:
    """Writes a recording."""
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *episodes)._asdict()
    joined["lengths"] = np.array([len(episode.rewards) for episode in episodes])
    write_tensors(path, joined, {"spec": dataclasses.asdict(spec)})


def recorded_spec(path: Path) -> Spec:
    return Spec.from_json(_recording(path).about["spec"])


def read_episodes(path: Path, spec: Spec) -> list[Episode]:
    """A recording's episodes, with their observations as `spec` has them."""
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
        steps = slice(start, start + length)
        seen = slice(start + index, start + index + length + 1)  # Each episode has one more.
        episodes.append(
            Episode(
                {name: array[seen] for name, array in observations.items()},
                file.arrays["actions"][steps],
                file.arrays["rewards"][steps],
                file.arrays["discounts"][steps],
            )
        )
        start += length
    return episodes


def _recording(path: Path) -> TensorFile:
    file = read_tensors(path)
    if "lengths" not in file.arrays:
        remedy = spell_command("eval", "RUN_DIR", record="FILE")
        raise InputError(f"{path} holds no demonstrations. Write some with {remedy}.")
    return file


def _read_again(observations: Observation, recorded: Spec, spec: Spec) -> Observation:
    """Recorded observations in the fields of `spec`, which may be packed or centred otherwise."""
    leading_axes = 2 if spec.agents else 1  # Time, and the members of a team.
    leading = next(iter(observations.values())).shape[:leading_axes]
    nest = recorded.nest(
        {n: x.reshape(-1, *x.shape[len(leading) :]) for n, x in observations.items()}
    )
    fields = {
        field.name: spec.readers[field.name].batch(nest).reshape(*leading, *field.shape)
        for field in spec.fields
    }
    return fields | {MASK: observations[MASK]} if spec.mask_source else fields


def npz_arrays(path: Path) -> dict[str, Any]:
    """The arrays of a .npz file. A name such as observations/speed is a key of a nest."""
    nest: dict[Any, Any] = {}
    try:
        with np.load(path) as file:
            for name, array in file.items():
                *parents, last = (int(key) if key.isdigit() else key for key in name.split("/"))
                branch = nest
                for key in parents:
                    branch = branch.setdefault(key, {})
                branch[last] = array
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a .npz file of plain arrays ({error}).") from None
    return nest


def episode_of_arrays(arrays: Mapping[str, Any], spec: Spec) -> Episode:
    """An episode in Minari's form, which has one more observation than there are steps."""
    rewards, terminated, truncated = _rewards_and_ends(arrays)
    infos = arrays.get("infos")
    observations = _observations(arrays, "observations", spec, infos, len(rewards) + 1)
    for name, flags in (("terminations", terminated), ("truncations", truncated)):
        if flags[:-1].any():
            raise SpecError(f"{name} is set before the last step.")
    return Episode(observations, _actions(arrays, spec, len(rewards)), rewards, 1.0 - terminated)


def episodes_of_transitions(arrays: Mapping[str, Any], spec: Spec) -> Iterator[Episode]:
    """The episodes in arrays that have a row for each step.

    An episode also ends where the next row does not follow on.
    """
    rewards, terminated, truncated = _rewards_and_ends(arrays)
    count, actions = len(rewards), _actions(arrays, spec, len(rewards))
    before = _observations(arrays, "observations", spec, arrays.get("infos"), count)
    after = _observations(arrays, "next_observations", spec, arrays.get("next_infos"), count)
    ends = terminated | truncated | (np.arange(count) == count - 1)
    for name, x in before.items():
        ends[:-1] |= (x[1:] != after[name][:-1]).any(axis=tuple(range(1, x.ndim)))
    for rows in np.split(np.arange(count), ends.nonzero()[0] + 1)[:-1]:
        observations = {
            n: np.concatenate([x[rows], after[n][rows[-1:]]]) for n, x in before.items()
        }
        yield Episode(observations, actions[rows], rewards[rows], 1.0 - terminated[rows])


def _rewards_and_ends(arrays: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rewards = as_batch(_required(arrays, "rewards"), "rewards", ()).astype(np.float64)
    if not (len(rewards) and np.isfinite(rewards).all()):
        raise SpecError("rewards is empty, or holds NaN or infinity.")
    arrays = {"truncations": np.zeros(len(rewards)), **arrays}
    count = len(rewards)
    return rewards, _flags(arrays, "terminations", count), _flags(arrays, "truncations", count)


def _flags(arrays: Mapping[str, Any], name: str, count: int) -> np.ndarray:
    flags = _sized(as_batch(_required(arrays, name), name, ()), name, count)
    if not np.isin(flags, (0, 1)).all():
        raise SpecError(f"{name} holds a value that is neither true nor false.")
    return flags != 0


def _observations(
    arrays: Mapping[str, Any], key: str, spec: Spec, infos: Any, count: int
) -> Observation:
    nest = _required(arrays, key)
    if isinstance(nest, list) and spec.leaves[0].path:
        raise SpecError(f"{key} is a list. Give the nest, with time as each array's first axis.")
    has_masks = spec.mask_source == "info" and isinstance(infos, Mapping) and MASK in infos
    if spec.mask_source == "info" and not has_masks:
        raise SpecError(f"{MASK} is missing from the infos. Minari needs record_infos=True.")
    masks = {MASK: infos[MASK]} if has_masks else {}
    flat = spec.flatten(nest, masks)
    return {name: _sized(x, f"{key} ({name})", count) for name, x in flat.items()}


def _actions(arrays: Mapping[str, Any], spec: Spec, count: int) -> np.ndarray:
    actions = as_batch(
        spec.actions.unnested(_required(arrays, "actions")), "actions", spec.actions.shape
    )
    return _sized(actions, "actions", count)


def _required(arrays: Mapping[str, Any], name: str) -> Any:
    if name not in arrays:
        raise SpecError(f"{name} is missing.")
    return arrays[name]


def _sized(array: np.ndarray, name: str, count: int) -> np.ndarray:
    if len(array) != count:
        raise SpecError(f"{name} has {len(array)} rows, where the rewards call for {count}.")
    return array
