"""Episodes from named arrays, in Minari's form or with a row for each step."""

import functools
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.envs.arrays import MASK, SpecError, as_batch
from qfleet.envs.spec import Spec
from qfleet.errors import InputError
from qfleet.logs.episodes import Episode


def of_episode(arrays: Mapping[str, Any], spec: Spec) -> Episode:
    """Minari's form: one more observation than there are steps."""
    rewards, terminated, truncated = _steps(arrays)
    infos = arrays.get("infos")
    observations = _observations(arrays, "observations", spec, infos, len(rewards) + 1)
    for name, flags in (("terminations", terminated), ("truncations", truncated)):
        if flags[:-1].any():
            raise SpecError(f"{name} is set before the last step.")
    return Episode(observations, _actions(arrays, spec, len(rewards)), rewards, 1.0 - terminated)


def of_transitions(arrays: Mapping[str, Any], spec: Spec) -> Iterator[Episode]:
    """A row for each step. An episode also ends where the next row does not follow on."""
    rewards, terminated, truncated = _steps(arrays)
    count, actions = len(rewards), _actions(arrays, spec, len(rewards))
    before, after = (
        _observations(arrays, f"{p}observations", spec, arrays.get(f"{p}infos"), count)
        for p in ("", "next_")
    )
    ends = terminated | truncated | (np.arange(count) == count - 1)
    for name, x in before.items():
        ends[:-1] |= (x[1:] != after[name][:-1]).any(axis=tuple(range(1, x.ndim)))
    for rows in np.split(np.arange(count), ends.nonzero()[0] + 1)[:-1]:
        observations = {
            n: np.concatenate([x[rows], after[n][rows[-1:]]]) for n, x in before.items()
        }
        yield Episode(observations, actions[rows], rewards[rows], 1.0 - terminated[rows])


def _steps(arrays: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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


def _observations(arrays: Mapping[str, Any], key: str, spec: Spec, infos: Any, count: int) -> Any:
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


def check_actions(episode: Episode, spec: Spec) -> None:
    indices = spec.encode(episode.actions)
    if spec.mask_source:
        masks = episode.observations[MASK][:-1]
        allowed = np.take_along_axis(masks, indices[..., None], axis=-1)[..., 0]
        if (masks.any(axis=-1) & ~allowed).any():
            raise SpecError(f"actions holds one that its {MASK} forbids.")


def _required(arrays: Mapping[str, Any], name: str) -> Any:
    if name not in arrays:
        raise SpecError(f"{name} is missing.")
    return arrays[name]


def _sized(array: np.ndarray, name: str, count: int) -> np.ndarray:
    if len(array) != count:
        raise SpecError(f"{name} has {len(array)} rows, where the rewards call for {count}.")
    return array


def as_mapping(episode: Any) -> Mapping[str, Any]:
    return episode if isinstance(episode, Mapping) else getattr(episode, "__dict__", {})


def npz_arrays(path: Path) -> dict[str, Any]:
    """A name such as observations/speed stands for a key of a nest."""
    nest: dict[Any, Any] = {}
    try:
        with np.load(path) as file:
            for name, array in file.items():
                *parents, last = (int(key) if key.isdigit() else key for key in name.split("/"))
                functools.reduce(lambda at, key: at.setdefault(key, {}), parents, nest)[last] = (
                    array
                )
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a .npz file of plain arrays ({error}).") from None
    return nest
