"""Experiments on a simulator before a new run, to find what would spoil the run in silence.

They look for copies that share a simulator, wrappers that keep running statistics, a team whose
rewards are opposed, a game that hides whose turn it is, and variables that do not reach a copy's
process. A trial that fails in any other way refuses nothing: the run will meet that fault too, and
explain it.
"""

import collections
import contextlib
import functools
import math
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from qfleet.envs.arrays import MASK
from qfleet.envs.batched import BatchedEnv, GymnasiumVectorEnvs, SyncEnvs
from qfleet.envs.games import opposed_rewards_error
from qfleet.envs.introspection import (
    Call,
    attributes_of,
    is_wrapper,
    layers_of,
    members,
    module_variables,
    watching,
)
from qfleet.envs.make import EnvFactory, explaining_limits_on_copies
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.worker_process import MakeEnv
from qfleet.envs.workers import pickled_job, run_in_a_worker
from qfleet.errors import InputError, RunError, notify
from qfleet.seeds import own_global_generators


def run_trials(
    factory: EnvFactory, spec: Spec, vectorization: str, *, has_several_copies: bool
) -> None:
    """Refuses an environment that fails a trial. Where the run has workers, so do the trials.

    `has_several_copies` says that one process of the run will hold more than one.
    """
    has_workers = factory.has_workers(vectorization)
    if has_workers:
        pickled_job(factory.make, spec, 1, 0)  # If it cannot be sent, that is said before the run.
    if has_workers and factory.script_variables and not factory.blueprint.is_trusted:
        _warn_of_lost_variables(factory, spec)
    if has_several_copies and vectorization != "subprocess":
        _require_independent_copies(factory, spec, vectorization)
    if factory.is_jax or factory.blueprint.is_trusted:
        return
    if not (spec.agents or spec.players or factory.has_unknown_wrappers):
        return
    if has_workers:
        refusal = run_in_a_worker(_refusal_after_play, factory.make, spec, factory.limits)
    else:
        refusal = _refusal_after_play(factory.make, spec)
    if refusal:
        raise InputError(refusal)


def _refusal_after_play(make: MakeEnv, spec: Spec) -> str | None:
    """Why the environment cannot be trained on, if anything. One copy is open at a time."""
    try:
        with own_global_generators(0):
            if spec.agents:
                with contextlib.closing(make(0)) as env:
                    _refuse_opposed_rewards(env, spec)
            elif spec.players:
                with contextlib.closing(make(0)) as env:
                    _refuse_hidden_sides(env, spec)
            else:
                _refuse_drifting_wrappers(functools.partial(make, 0), spec)
    except InputError as error:
        return str(error)
    except Exception:  # The run will meet that fault too, and explain it.
        return None
    return None


# Variables that a script has set in a module, which a copy's process imports afresh.

_MOST_NAMES_SHOWN = 5


def _warn_of_lost_variables(factory: EnvFactory, spec: Spec) -> None:
    """It only warns, since a module may also set a variable anew in each process, as to its id."""
    there = run_in_a_worker(_variables_of_a_copy, factory.make, spec, factory.limits) or {}
    here = factory.script_variables
    lost = sorted(name for name in here.keys() & there.keys() if here[name] != there[name])
    if lost:
        more = " and more" if len(lost) > _MOST_NAMES_SHOWN else ""
        notify(
            "With vectorization=subprocess each copy imports its modules afresh, and so has other "
            f"values than this process in {', '.join(lost[:_MOST_NAMES_SHOWN])}{more}. If your "
            "script sets them, pass them in env_kwargs, or set them in the function that makes the "
            "environment."
        )


def _variables_of_a_copy(make: MakeEnv, spec: Spec) -> dict[str, int]:
    make(0).close()  # Its constructor may import more.
    return module_variables()


# Copies that are really one simulator.

_SHARING_STEPS = 4
_SHARING_ROUNDS = 20  # For which a difference must last. Chance does so once in 10**12.


def _require_independent_copies(factory: EnvFactory, spec: Spec, vectorization: str) -> None:
    if factory.is_jax or factory.blueprint.maker.is_trusted:
        return
    # Reseeded, a generator that the copies share would pass for a shared simulator.
    make = factory.make_without_reseeding
    has_workers = factory.has_workers(vectorization)
    is_shared: bool | None = False
    with own_global_generators(0), contextlib.ExitStack() as stack:
        try:
            with explaining_limits_on_copies():
                watched = stack.enter_context(contextlib.closing(make(0)))
                other = stack.enter_context(contextlib.closing(make(0)))
        except RunError as error:
            raise InputError(str(error)) from error.__cause__
        if _are_one_object([watched, other]):
            raise InputError(
                "env returns the same object each time, but a run steps many copies side by "
                "side. Have it make a new one (env=MyEnv, not env=lambda: my_env). If there "
                "can only be one, set max_copies=1, or use vectorization=subprocess."
            )
        if factory.is_single and not has_workers:
            is_shared = _share_a_simulator(watched, other, spec)
    if has_workers:  # A step may crash its process, so none is taken in this one.
        is_shared = run_in_a_worker(_new_copies_share_a_simulator, make, spec, factory.limits)
    if is_shared:
        raise InputError(
            "Copies of the environment share a simulator: stepping one changes another. "
            "Use vectorization=subprocess, which gives each a process, or max_copies=1."
        )


def _are_one_object(envs: list[Any]) -> bool:
    """Whether any two are the same object, under any wrappers and in any vectors."""
    simulators = []
    for env in envs:
        for copy in getattr(env.unwrapped, "envs", [env]):
            simulators.append(getattr(copy.unwrapped, "adapted", copy.unwrapped))
    return len(set(map(id, simulators))) < len(simulators)


def _new_copies_share_a_simulator(make: MakeEnv, spec: Spec) -> bool:
    with contextlib.closing(make(0)) as watched, contextlib.closing(make(0)) as other:
        return _share_a_simulator(watched, other, spec)


def _share_a_simulator(watched: Any, other: Any, spec: Spec) -> bool:
    """Whether some number always repeats when `watched` plays alone, and never beside `other`."""
    first, second = SyncEnvs([watched], spec), SyncEnvs([other], spec)
    usual = _numbers_shown(first, None, spec)
    if usual is None:
        return False
    suspects = np.ones(len(usual), bool)
    # In no regular order, since an environment may have a rhythm of its own.
    order = np.random.default_rng(0).permutation([True, False] * _SHARING_ROUNDS)
    for is_alone in [False, *order]:
        seen = _numbers_shown(first, None if is_alone else second, spec)
        repeats = False if seen is None else seen == usual
        suspects &= repeats == is_alone
        if not suspects.any():
            return False
    return True


def _numbers_shown(envs: SyncEnvs, other: SyncEnvs | None, spec: Spec) -> np.ndarray | None:
    """All that `envs` shows in a few steps, with `other` playing between them. None on a fault."""

    def actions(observation: Observation, seed: int) -> np.ndarray:
        return spec.random_actions(observation, np.random.default_rng(seed))

    # Drawing from one global generator does no harm, so it must not show.
    with contextlib.suppress(Exception), own_global_generators(0):
        observation = envs.reset(0)
        seen = list(observation.values())
        for time in range(_SHARING_STEPS):
            if other:
                with own_global_generators(1 + time):
                    other.step(actions(other.reset(1 + time), 1 + time))
            step = envs.step(actions(observation, time))
            observation = step.observation
            seen += [*observation.values(), step.reward, step.ended]
        return np.concatenate(seen, axis=None)
    return None


# Wrappers that learn as they go, such as those that normalise. Each copy has statistics of its own,
# and none is saved with the policy. So the policy would be scored on other numbers than it was
# trained on, and served on others again.

_STATISTICS = ("obs_rms", "return_rms", "ret_rms")  # As Gymnasium and Stable-Baselines3 name them.
_SWITCHES = ("_update_running_mean", "training")
_STATELESS_MODULES = ("qfleet.", "gymnasium.wrappers.common", "gymnasium.vector.")
_SEASONING_STEPS, _DRIFT_STEPS = 100, 20
_COMPARED_STEPS = 4  # The last ones. At first a wrapper may still show the episode before.


def refuse_known_normalisers(env: Any) -> None:
    """Refuses the normalisers of Gymnasium and SB3 anywhere in `env`, unless they are frozen."""
    for member in members(env):
        attributes = attributes_of(member)
        is_frozen = any(attributes.get(switch) is False for switch in _SWITCHES)
        if any(name in attributes for name in _STATISTICS) and not is_frozen:
            raise _statistics_error(type(member).__name__)
        if issubclass(type(member), AsyncVectorEnv):
            _refuse_normalisers_in_processes(member)


def has_unknown_wrappers(env: Any) -> bool:
    """Whether any wrapper of `env` may keep something from one episode to the next."""
    return not all(
        type(layer).__module__.startswith(_STATELESS_MODULES) for layer in layers_of(env)[1:]
    )


def _refuse_drifting_wrappers(make: Callable[[], Any], spec: Spec) -> None:
    """Refuses any wrapper whose output depends on what happened in earlier episodes.

    Two copies play alike. The simulator of each has played before, and the wrappers of only one.
    """
    history: list[Call] = []
    with contextlib.closing(make()) as env:
        layers = layers_of(env)
        with watching(layers[0], ("reset", "step"), functools.partial(_note_call, history)):
            _play_at_random(env, spec, 1, _SEASONING_STEPS)
        seasoned = _last_outputs(env, spec)
    fresh = _outputs_of_fresh_wrappers(make, spec, history)
    if seasoned[-1] == fresh[-1]:
        return
    index = next(index for index in range(len(layers)) if seasoned[index] != fresh[index])
    if not is_wrapper(layers[index]):
        return
    is_noise = _outputs_of_fresh_wrappers(make, spec, history) != fresh
    episodes = sum(call.method == "reset" for call in history)
    only_counts = _outputs_after_resets(make, spec, episodes)[index] == seasoned[index]
    if not (is_noise or only_counts):  # As one does that takes its scenarios in turn.
        raise _statistics_error(type(layers[index]).__name__)


def _statistics_error(wrapper: str) -> InputError:
    return InputError(
        f"{wrapper} keeps running statistics. They differ in each copy of the environment and are "
        "not saved with the policy, so no score would hold for it. Take it out of env or wrappers: "
        "qfleet has normalize_observations, normalize_rewards and novelty_bonus for such jobs."
    )


def _refuse_normalisers_in_processes(vector: AsyncVectorEnv) -> None:
    for statistics, wrapper in (
        ("obs_rms", "NormalizeObservation"),
        ("return_rms", "NormalizeReward"),
    ):
        names = (statistics, "update_running_mean")
        has_both = all(vector.call("has_wrapper_attr", name)[0] for name in names)
        if has_both and vector.get_attr("update_running_mean")[0]:
            raise _statistics_error(wrapper)


def _outputs_of_fresh_wrappers(
    make: Callable[[], Any], spec: Spec, history: list[Call]
) -> list[list[bytes]]:
    with contextlib.closing(make()) as env:
        with own_global_generators(1):
            _repeat(history, layers_of(env)[0])
        return _last_outputs(env, spec)


def _outputs_after_resets(make: Callable[[], Any], spec: Spec, resets: int) -> list[list[bytes]]:
    with contextlib.closing(make()) as env:
        for _ in range(resets):
            _play_at_random(env, spec, 0, steps=0)
        return _last_outputs(env, spec)


def _note_call(history: list[Call], call: Call) -> None:
    history.append(call._replace(result=pickle.dumps(call.result[:-1])))  # Less the info.


def _repeat(history: list[Call], simulator: Any) -> None:
    """Makes the same calls again. It leaves an episode that goes another way, as masks may too."""
    is_alike = True
    for call in history:
        if is_alike or call.method == "reset":
            result = getattr(simulator, call.method)(*call.arguments, **call.keywords)
            is_alike = pickle.dumps(result[:-1]) == call.result


def _last_outputs(env: Any, spec: Spec) -> list[list[bytes]]:
    """The observations and rewards of each layer, at the end of some random play."""
    layers = layers_of(env)
    outputs: list[list[bytes]] = [[] for _ in layers]
    with contextlib.ExitStack() as stack:
        for layer, record in zip(layers, outputs, strict=True):
            stack.enter_context(watching(layer, ("step",), functools.partial(_note_output, record)))
        _play_at_random(env, spec, 0, _DRIFT_STEPS)
    return [record[-_COMPARED_STEPS:] for record in outputs]


def _note_output(record: list[bytes], call: Call) -> None:
    record.append(pickle.dumps(call.result[:2]))


def _play_at_random(env: Any, spec: Spec, seed: int, steps: int) -> None:
    is_vector, random = isinstance(env, VectorEnv), np.random.default_rng(seed)
    envs: BatchedEnv = GymnasiumVectorEnvs(env, spec) if is_vector else SyncEnvs([env], spec)
    with own_global_generators(seed):
        observation = envs.reset(seed)
        for _ in range(steps):
            actions = spec.random_actions(observation, random)  # One row, unless there are masks.
            actions = np.broadcast_to(actions, (envs.count, *actions.shape[1:])).copy()
            observation = envs.step(actions).observation


# Teams whose rewards are opposed, and games that hide whose turn it is.

_SEEDS, _LONGEST_EPISODE = 20, 1000
_USUAL_STEPS, _MOST_STEPS = 1000, 20_000  # No more seeds are begun for a team, and for a suspect.
_STANDARD_ERRORS = 2
_SUSPECT, _OPPOSED = -0.3, -0.75  # Correlations of an agent's gains with those of the others.
_MOVES = 2000
_CHANCE = 1e-6


def _refuse_opposed_rewards(env: Any, spec: Spec) -> None:
    """Refuses a team in which the others lose what one agent gains by its actions.

    Each seed is played twice, with other actions, so that luck cancels out.
    """
    if env.unwrapped.is_cooperative:
        return
    rewards, gains = [], []
    for seed in range(_SEEDS):
        first, second = (_rewards_of_agents(env, spec, seed, attempt) for attempt in range(2))
        rewards += first + second
        gains += [x - y for x, y in zip(first, second, strict=False)]
        if len(rewards) >= _USUAL_STEPS and not _may_be_opposed(np.array(rewards), np.array(gains)):
            return
        if len(rewards) >= _MOST_STEPS:
            break
    paid, gained = np.array(rewards), np.array(gains)
    correlations = _correlations(gained)
    agent = correlations.argmin()
    products = gained[:, agent] * (gained.sum(axis=1) - gained[:, agent])
    is_beyond_chance = -products.sum() > _STANDARD_ERRORS * np.linalg.norm(products)
    # Teammates may also vie for a reward that either can earn, but then nobody pays for it.
    one_pays = ((paid.max(axis=1) > 0) & (paid.min(axis=1) < 0)).any()
    has_fixed_sum = np.allclose(gained.sum(axis=1), 0, atol=1e-6 * abs(gained).max())
    if correlations[agent] < _OPPOSED and is_beyond_chance and (one_pays or has_fixed_sum):
        raise opposed_rewards_error(spec.agents[agent])


def _may_be_opposed(rewards: np.ndarray, gains: np.ndarray) -> bool:
    """Whether to play on. Rewards count too: a contest with one steady winner shows no gains."""
    unusual = rewards - np.median(rewards, axis=0)
    return bool(min(_correlations(gains).min(), _correlations(unusual).min()) < _SUSPECT)


def _refuse_hidden_sides(env: Any, spec: Spec) -> None:
    """Refuses a game whose players see the same, though a move's effect depends on its mover."""
    game, envs, random = env.unwrapped.adapted, SyncEnvs([env], spec), np.random.default_rng(0)
    # For each position, action and aspect of an outcome: what came of it for each player.
    outcomes: dict[Any, Any] = collections.defaultdict(lambda: collections.defaultdict(list))
    observation = envs.reset(0)
    for _ in range(_MOVES):
        views = [game.observe(player) for player in spec.players]
        if any(not np.array_equal(*reader.stack(views)) for reader in spec.readers.values()):
            return
        mover, action = game.agent_selection, spec.random_actions(observation, random)
        move, step = (_features(observation), action.tobytes()), envs.step(action)
        outcomes[move, "reward"][mover].append(np.sign(step.reward[0]))
        outcomes[move, "next"][mover].append(_features(step.final_observation or step.observation))
        observation = step.observation
    if any(len(each) == 2 and _differ(*each.values()) for each in outcomes.values()):
        raise InputError(
            "Both players of this game get the same observation, which does not show whose turn "
            "it is, and yet the same move does one thing for one and another for the other. "
            "Self-play has one network for both, so show the game from the mover's side. Or train "
            f"one of them against an opponent, as in seat={spec.players[0]}."
        )


def _rewards_of_agents(env: Any, spec: Spec, seed: int, attempt: int) -> list[np.ndarray]:
    """Each agent's reward at each step of one episode of random play."""
    envs, random = SyncEnvs([env], spec, resets=False), np.random.default_rng([seed, attempt])
    rewards = []
    with own_global_generators(seed):
        observation = envs.reset(seed)
        for _ in range(_LONGEST_EPISODE):
            step = envs.step(spec.random_actions(observation, random))
            rewards.append(np.array(env.unwrapped.rewards, np.float64).ravel())
            observation = step.observation
            if step.ended[0]:
                break
    return rewards


def _correlations(gains: np.ndarray) -> np.ndarray:
    """Each agent's correlation with the sum of the others. It is 0 where either is always 0."""
    others = gains.sum(axis=1, keepdims=True) - gains
    spread = np.linalg.norm(gains, axis=0) * np.linalg.norm(others, axis=0)
    return (gains * others).sum(axis=0) / np.where(spread > 0, spread, 1)


def _features(observation: Observation) -> int:
    return hash(tuple(array.tobytes() for name, array in observation.items() if name != MASK))


def _differ(first: list[Any], second: list[Any]) -> bool:
    """Whether two samples have no value in common, and are too large for that to be chance."""
    if not set(first).isdisjoint(second):
        return False
    ways_to_part = 2 ** len({*first, *second})
    return ways_to_part / math.comb(len(first) + len(second), len(first)) < _CHANCE
