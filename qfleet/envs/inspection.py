"""Reads a Spec from one open copy of an environment, and says what keeps it from being used."""

import copy
import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from qfleet.config.settings import Config
from qfleet.envs import fitting
from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.dm import NO_TURN
from qfleet.envs.mask_sources import find_mask, refuse_reordered_actions, with_mask_in_info
from qfleet.envs.masks import could_mean_either, read_masks, rows_of
from qfleet.envs.seeding import Reseeding, reseeding_for
from qfleet.envs.spaces import actions_of, left_out, make_spec
from qfleet.envs.spec import Spec
from qfleet.envs.team import Team
from qfleet.envs.turns import OneSeat, SelfPlay
from qfleet.errors import InputError

_TRIAL_STEPS = 8
_TRIAL_MOVES = 200  # Enough to end most games, and so to see whether they are zero-sum.


class Inspection(NamedTuple):
    spec: Spec
    action_mask: str | None  # As the setting, with auto settled.
    needs_mask_wrapper: bool
    is_mask_ambiguous: bool
    left_out: dict[str, Any]  # The spaces of fields that are no arrays of numbers.
    reseeding: Reseeding


def inspect_env(
    env: Any, config: Config, is_jax: bool, is_seeded: bool, **choosing: Any
) -> Inspection:
    """`is_seeded` says that its copies are known to follow the seeds that they are given."""
    is_vector, is_team = isinstance(env, VectorEnv), isinstance(env, Team)
    prefix = "single_" if is_vector else "member_" if is_team else ""
    space, action_space = (_space(env, f"{prefix}{x}_space") for x in ("observation", "action"))
    actions = actions_of(action_space, **choosing)  # Refuses a space before anything is stepped.
    reseeding = Reseeding.NONE if is_seeded else reseeding_for(env, lambda: _first_reset(env))
    observation, info = _first_reset(env)
    players = env.players if is_jax or isinstance(env, SelfPlay) else ()

    def first_of(masks: Any) -> Any:
        return rows_of(masks)[0] if is_vector else masks

    name, shown = config.action_mask, observation[0] if is_team else observation
    if name == "auto" and is_jax:
        name = MASK
    elif name == "auto":
        told = {key: masks[0] for key, masks in info.items()} if is_team else info
        name = find_mask(env, shown, told, lambda masks: read_masks(actions, [first_of(masks)]))
    as_given = env
    is_in_info = name != MASK and name not in getattr(space, "spaces", ())
    if needs_wrapper := is_in_info and not (is_jax and name is None):
        observation, info = _first_reset(env := with_mask_in_info(env, name))
        if name and MASK not in info:
            raise InputError(f"action_mask is {name}, but no key or method has that name.")
    spec = make_spec(space, action_space, info, config.observation_keys, name, **choosing)
    agents = env.unwrapped.agents if is_team else ()
    spec = dataclasses.replace(
        spec, agents=agents, marks_absence=is_team, mask_layout=config.mask_layout, players=players
    )
    try:
        spec.flatten(observation, info) if is_vector else spec.stack([observation], [info])
    except SpecError as error:
        raise InputError(f"The environment breaks its spec at reset: {error}") from None
    is_ambiguous = False
    if spec.mask_source and not config.mask_layout:
        mask = spec.mask_in(info if spec.mask_source == "info" else shown)
        mask = mask[0] if is_team and spec.mask_source == "info" else first_of(mask)
        is_ambiguous = could_mean_either(actions, mask)
    if players and not is_jax:
        _play(env, spec, observation, info, _TRIAL_MOVES)
    if not config.has_own_torso:
        if config.normalize_observations == "auto":
            spec = fitting.with_grey_images(spec, space)
            if not (is_vector or is_team or is_jax or players):
                first = copy.deepcopy(observation)
                spec = fitting.with_offsets(spec, first, lambda: _play(env, spec, first, info))
        spec = spec if is_jax else fitting.packed(spec)
    if isinstance(env.unwrapped, OneSeat):  # So that a fault of the game shows before a run begins.
        _play(env, spec, *_first_reset(env))
    if name and spec.mask_source:
        refuse_reordered_actions(as_given, name)
    not_numbers = left_out(space, config.observation_keys)
    return Inspection(spec, name, needs_wrapper, is_ambiguous, not_numbers, reseeding)


def _space(env: Any, name: str) -> Any:
    space = getattr(env, name, None)
    if type(space).__module__.startswith("gym."):
        raise InputError(
            f"The environment's {name} is one of the old gym package. Take it from "
            "gymnasium.spaces instead."
        )
    if hasattr(space, "sample"):
        return space
    raise InputError(f"The environment's {name} must be one of gymnasium.spaces, not {space!r}.")


def _first_reset(env: Any) -> tuple[Any, dict[str, Any]]:
    try:
        first = env.reset(seed=0)
    except TypeError as error:
        if not re.search(r"reset\(\) (got an unexpected keyword|missing|takes)", str(error)):
            raise
        raise InputError(
            f"The environment's reset cannot be called ({error}). Write it as "
            "`def reset(self, *, seed=None, options=None)`, and begin it with "
            "`super().reset(seed=seed)`."
        ) from None
    if not (
        isinstance(first, tuple | list) and len(first) == 2 and isinstance(first[1], dict | None)
    ):
        raise InputError("The environment's reset must return (observation, info).")
    while NO_TURN in (first[1] or ()):  # The seat says if it never gets one.
        first = env.reset()
    return first[0], first[1] or {}


def _play(
    env: Any, spec: Spec, observation: Any, info: Any, steps: int = _TRIAL_STEPS
) -> list[Any]:
    """A few observations of random play, as the environment gives them."""
    random, seen = np.random.default_rng(0), []
    for _ in range(steps):
        indices = spec.random_actions(spec.stack([observation], [info or {}]), random)
        observation, _, terminated, truncated, info = env.step(
            spec.actions.for_each_env(indices)[0]
        )
        if terminated or truncated:
            observation, info = env.reset()
        seen.append(copy.deepcopy(observation))
    return seen
