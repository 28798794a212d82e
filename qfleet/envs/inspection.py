"""Reads an environment into a `Spec` and an `EnvFactory`, or says what keeps it from being used.

An environment's quirks end here: which fields count, where the mask is, what must be reseeded, and
what is packed or centred. The rest of qfleet sees only the two results.
"""

import contextlib
import copy
import dataclasses
import traceback
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from qfleet.agents.registry import is_users, obstacle_to_lists
from qfleet.config.settings import Config
from qfleet.envs import adapters
from qfleet.envs.actions import Actions, could_mean_either, read_masks, rows_of
from qfleet.envs.adapters.interface import Env
from qfleet.envs.arrays import MASK, KeyPath, SpecError
from qfleet.envs.candidates import CandidateSearch, candidates_name, named_candidates
from qfleet.envs.games import EachForItself, OneSeat, SelfPlay, Team
from qfleet.envs.introspection import layers_of, module_variables
from qfleet.envs.make import Blueprint, EnvFactory, signature_of
from qfleet.envs.masks import find_mask, refuse_reordered_actions, with_mask_in_info
from qfleet.envs.metering import StepMeter
from qfleet.envs.seeding import Reseeding, reseeding_for
from qfleet.envs.spaces import (
    Space,
    actions_of,
    folded,
    is_list,
    left_out,
    make_spec,
    packed,
    shown_leaves,
    with_grey_images,
    with_offsets,
)
from qfleet.envs.spec import NO_TURN, Spec, field_name
from qfleet.envs.trials import has_unknown_wrappers, refuse_known_normalisers
from qfleet.envs.workers import WorkerLimits
from qfleet.errors import InputError, display_value
from qfleet.seeds import own_global_generators

_TRIAL_STEPS = 8
_TRIAL_MOVES = 200  # Enough to end most games, and so to see whether they are zero-sum.


class Inspection(NamedTuple):
    """All that one look at an environment has found."""

    factory: EnvFactory
    spec: Spec
    settled: dict[str, Any]  # The settings that follow from it, such as action_mask.
    # A new run is refused or warned for these two. A stored run was let through when it began.
    is_mask_ambiguous: bool
    left_out: dict[str, Space]  # The spaces of the fields that cannot be read.
    steps: int  # Those that the look took.
    has_table: bool  # Its candidates are the rows of a Box.
    doubt: str  # What a new run says of a table that was not taken for its candidates.


class _Reset(NamedTuple):
    observation: Any
    info: dict[str, Any]


def inspect(config: Config, *, branched: bool = False, may_step: bool = True) -> Inspection:
    """Makes one copy of the environment, reads it and closes it.

    `branched` says that the agent chooses each dimension of an action on its own. A caller that
    reads observations as a stored spec says needs no step to be taken. The config and the global
    generators are left as they were.
    """
    meter = StepMeter(max(_TRIAL_STEPS, config.steps_beside_training() // 10) if may_step else 0)
    blueprint = Blueprint.of(config)
    before = module_variables() if config.vectorization == "subprocess" else {}
    with own_global_generators(0), contextlib.closing(blueprint.make(0)) as env:
        found = _inspect_copy(env, blueprint, config, branched, meter)
    if not before:
        return found
    unchanged = dict(before.items() & module_variables().items())
    return found._replace(factory=dataclasses.replace(found.factory, script_variables=unchanged))


def _inspect_copy(
    env: Any, blueprint: Blueprint, config: Config, branched: bool, meter: StepMeter
) -> Inspection:
    is_jax, is_simulation = adapters.is_jax(env), adapters.is_simulation(env)
    is_trusted = is_jax or blueprint.is_trusted
    if not is_trusted:
        refuse_known_normalisers(env)
    space, action_space = _spaces_of(env)
    actions = actions_of(action_space, config.action_bins, branched)  # Refuses before any step.

    ignores_reset_seed = getattr(env.unwrapped, "ignores_reset_seed", False)
    follows_its_seed = blueprint.takes_seed if ignores_reset_seed else is_trusted
    reseeding = Reseeding.NONE if follows_its_seed else reseeding_for(env, lambda: _reset(env))

    first = _reset(env)
    mask_name = _mask_name(env, first, actions, config.action_mask)
    needs_mask_wrapper = _needs_mask_wrapper(env, space, mask_name)
    stepped = env
    if needs_mask_wrapper:
        stepped = with_mask_in_info(env, mask_name)
        first = _reset(stepped)
        if mask_name and MASK not in first.info:
            raise InputError(f"action_mask is {mask_name}, but no key or method has that name.")

    keys = config.observation_keys
    reads_lists = not (is_jax or isinstance(env, VectorEnv | Team | SelfPlay | EachForItself))
    candidates, doubt = None, ""
    if reads_lists:
        steps = meter.count
        candidates, doubt = _find_candidates(stepped, mask_name, config, meter)
        if candidates is None and is_simulation:
            env.unwrapped.fix_count()
            space, action_space = _spaces_of(env)
        first = _reset(stepped) if meter.count > steps else first
    elif config.candidates not in ("auto", None):
        raise InputError("candidates is for one environment with one player. Leave it out.")
    deciders = env.agents if isinstance(env, EachForItself) else ()
    if config.own_rewards and not deciders:
        raise InputError("own_rewards is for all the agents of a parallel game. Leave it out.")
    name = None if candidates is None else candidates_name(candidates)
    blueprint = dataclasses.replace(blueprint, options=blueprint.options._replace(candidates=name))
    read = (keys, mask_name, config.action_bins, branched, reads_lists, candidates)
    spec = dataclasses.replace(
        make_spec(space, action_space, first.info, *read),
        has_events=is_simulation or bool(deciders),
        has_streams=env.unwrapped.has_streams if is_simulation else bool(deciders),
        deciders=deciders,
        agents=env.agents if isinstance(env, Team) else (),
        marks_absence=isinstance(env, Team),
        mask_layout=config.mask_layout,
        players=_players_of(env),
    )
    _require_spec_kept(env, spec, first)
    is_mask_ambiguous = _is_mask_ambiguous(env, spec, first)
    if isinstance(env, SelfPlay):
        _play_at_random(stepped, spec, first, meter, _TRIAL_MOVES)
    if not config.has_own_torso:
        if config.normalize_observations == "auto":
            spec = _fitted_to_values(stepped, spec, space, first, meter)
        if not is_jax:
            spec = packed(spec)
        spec = folded(spec)
    if isinstance(env, OneSeat):  # So that a fault of the game shows before a run begins.
        _play_at_random(stepped, spec, _reset(stepped), meter)
    if mask_name and spec.mask_source:
        refuse_reordered_actions(env, mask_name)
    if config.opponent != "random" and not spec.players and config.seat is None:
        raise InputError("opponent is for a game of turns, and this is none. Leave it out.")

    actors_at_once = 1 if config.launch == "local" else config.actors
    is_capped = config.max_simulator_steps is not None
    factory = EnvFactory(
        blueprint=blueprint,
        limits=WorkerLimits(
            config.step_timeout, config.max_restarts, actors_at_once, not is_capped
        ),
        fixed_count=env.num_envs if isinstance(env, VectorEnv) else None,
        is_jax=is_jax,
        time_limit=_time_limit(env),
        has_unknown_wrappers=has_unknown_wrappers(env),
        ignores_reset_seed=ignores_reset_seed,
        reseeding=reseeding,
        action_mask=mask_name,
        needs_mask_wrapper=needs_mask_wrapper,
    )
    settled = {
        "envs_per_actor": _envs_per_actor(config, factory.fixed_count),
        "action_mask": mask_name,
        "candidates": name,
    }
    leaves = shown_leaves(space, keys, mask_name)
    has_table = candidates is not None and not is_list(leaves[candidates])
    unread = left_out(leaves, reads_lists)
    return Inspection(
        factory, spec, settled, is_mask_ambiguous, unread, meter.count, has_table, doubt
    )


def _find_candidates(
    env: Any, mask_name: str | None, config: Config, meter: StepMeter
) -> tuple[KeyPath | None, str]:
    """The path of the field of which an action picks a row, or else any doubt about a table."""
    space, action_space = _spaces_of(env)
    leaves = shown_leaves(space, config.observation_keys, mask_name)
    if config.candidates not in ("auto", None):
        return named_candidates(str(config.candidates), leaves, action_space), ""
    if config.candidates is None or not isinstance(action_space, Discrete):
        return None, ""

    def mask_of(observation: Any, info: dict[str, Any]) -> Any:
        return (
            observation[mask_name] if mask_name in getattr(space, "spaces", ()) else info.get(MASK)
        )

    search = CandidateSearch(env, mask_of, meter, action_space)
    if adapters.is_simulation(env) and ("options",) in leaves:
        is_plain = env.unwrapped.gives_counts and search.has_one_length(("options",))
        return None if is_plain else ("options",), ""
    if lists := [path for path, leaf in leaves.items() if is_list(leaf)]:
        return search.among_lists(lists), ""
    # A table can also be read as it is, so it is left so for whatever could not read its rows.
    is_game = isinstance(env.unwrapped, OneSeat)
    if is_game or is_users(config.agent) or obstacle_to_lists(config.flat()):
        return None, ""
    path, why_not = search.among_tables(leaves)
    if path is None or not why_not:
        return path, ""
    return None, (
        f"{field_name(path)} has a row for each action, but {why_not}. If an action picks one of "
        f"its rows, whatever their order, candidates={candidates_name(path)} learns far better."
    )


def _spaces_of(env: Env) -> tuple[Space, Space]:
    """The observation and action spaces of one copy, or of one member of a team."""
    prefix = ""
    if isinstance(env, VectorEnv):
        prefix = "single_"
    elif isinstance(env, Team):
        prefix = "member_"
    return _space(env, f"{prefix}observation_space"), _space(env, f"{prefix}action_space")


def _space(env: Env, name: str) -> Space:
    space: Any = getattr(env, name, None)
    if type(space).__module__.startswith("gym."):
        raise InputError(
            f"The environment's {name} is one of the old gym package. Take it from "
            "gymnasium.spaces instead."
        )
    if not hasattr(space, "sample"):
        raise InputError(
            f"The environment's {name} must be one of gymnasium.spaces, not {display_value(space)}."
        )
    return space


def _time_limit(env: Env) -> int | None:
    limits = [layer._max_episode_steps for layer in layers_of(env) if isinstance(layer, TimeLimit)]
    return min(limits, default=None)


def _players_of(env: Any) -> tuple[str | int, ...]:
    return env.players if adapters.is_jax(env) or isinstance(env, SelfPlay) else ()


def _mask_name(env: Env, first: _Reset, actions: Actions, setting: str | None) -> str | None:
    """The setting `action_mask`, with auto settled."""
    if setting != "auto":
        return setting
    if adapters.is_jax(env):
        return MASK
    observation, info = first
    if isinstance(env, Team):  # Its first member stands for all.
        observation, info = observation[0], {key: values[0] for key, values in info.items()}

    def check(mask: Any) -> None:
        read_masks(actions, [rows_of(mask)[0] if isinstance(env, VectorEnv) else mask])

    return find_mask(env, observation, info, check)


def _needs_mask_wrapper(env: Env, space: Space, mask_name: str | None) -> bool:
    """Whether a mask must be moved to its usual place in the info, or be hidden there."""
    if mask_name == MASK or mask_name in getattr(space, "spaces", ()):
        return False
    return mask_name is not None or not adapters.is_jax(env)  # JAX's infos hold no mask to hide.


def _is_mask_ambiguous(env: Env, spec: Spec, first: _Reset) -> bool:
    if not spec.mask_source or spec.mask_layout:
        return False
    if spec.mask_source == "info":
        mask = spec.mask_in(first.info)
        if isinstance(env, Team):
            mask = mask[0]
    else:
        mask = spec.mask_in(first.observation[0] if isinstance(env, Team) else first.observation)
    if isinstance(env, VectorEnv):
        mask = rows_of(mask)[0]
    return could_mean_either(spec.actions, mask)


def _require_spec_kept(env: Env, spec: Spec, first: _Reset) -> None:
    try:
        if isinstance(env, VectorEnv):
            spec.flatten(first.observation, first.info)
        else:
            spec.stack([first.observation], [first.info])
    except SpecError as error:
        raise InputError(f"The environment breaks its spec at reset: {error}") from None


def _fitted_to_values(env: Env, spec: Spec, space: Space, first: _Reset, meter: StepMeter) -> Spec:
    """Marks the grey images and, for one plain simulator, the numbers that need an offset."""
    spec = with_grey_images(spec, space)
    if isinstance(env, VectorEnv) or adapters.is_jax(env) or spec.agents or spec.players:
        return spec
    kept = _Reset(copy.deepcopy(first.observation), first.info)  # The next step may overwrite it.
    return with_offsets(spec, kept.observation, lambda: _play_at_random(env, spec, kept, meter))


def _envs_per_actor(config: Config, fixed_count: int | None) -> int:
    """If `max_copies` cuts their number, about a quarter of the copies are left to evaluate."""
    wanted, most, actors = fixed_count or config.envs_per_actor, config.max_copies, config.actors
    if not most or config.launch == "compiled":
        return wanted
    if actors * (fixed_count or 1) > most:
        each = f" with a vector of {fixed_count} each" if fixed_count else ""
        raise InputError(
            f"max_copies={most} is too few for actors={actors}{each}. Raise it, or lower that."
        )
    if actors * wanted <= most:
        return wanted
    return max(1, (most - max(1, most // 4)) // actors)


def _reset(env: Env) -> _Reset:
    """Resets with a fixed seed, and refuses a `reset` that is not written as Gymnasium's."""
    try:
        result: Any = env.reset(seed=0)
    except TypeError as error:
        if not _has_uncallable_reset(env, error):
            raise
        raise InputError(
            f"The environment's reset cannot be called ({error}). Write it as "
            "`def reset(self, *, seed=None, options=None)`, and begin it with "
            "`super().reset(seed=seed)`."
        ) from None
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not is_pair or not isinstance(result[1], dict | None):
        raise InputError("The environment's reset must return (observation, info).")
    while NO_TURN in (result[1] or ()):  # `OneSeat` raises if it never gets a turn.
        result = env.reset()
    return _Reset(result[0], result[1] or {})


def _has_uncallable_reset(env: Env, error: TypeError) -> bool:
    """Whether some layer's `reset` was never entered, and does not take Gymnasium's keywords."""
    entered = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    layers = layers_of(env)
    if isinstance(env.unwrapped, Team | EachForItself | SelfPlay | OneSeat):
        game = env.unwrapped.adapted
        layers += [game, getattr(game, "unwrapped", game)]
    for layer in layers:
        signature = signature_of(layer.reset)
        if signature is None or getattr(layer.reset, "__code__", None) in entered:
            continue
        try:
            signature.bind(seed=0, options=None)
        except TypeError:
            return True
    return False


def _play_at_random(
    env: Any, spec: Spec, first: _Reset, meter: StepMeter, steps: int = _TRIAL_STEPS
) -> list[Any]:
    """The observations of a few steps of one copy, as the environment gives them."""
    observation, info = first
    random, seen = np.random.default_rng(0), []
    for _ in range(int(min(steps, meter.left))):
        indices = spec.random_actions(spec.stack([observation], [info or {}]), random)
        [action] = spec.actions.for_each_env(indices)
        meter.add(1)
        observation, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            observation, info = env.reset()
        seen.append(copy.deepcopy(observation))
    return seen
