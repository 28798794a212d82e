"""Experiments on a simulator before a new run, to find what would spoil the run in silence.

They look for copies that share a simulator, wrappers that keep running statistics, a team whose
rewards are opposed, a game that hides whose turn it is, and variables that do not reach a copy's
process. A trial that fails in any other way refuses nothing: the run will meet that fault too, and
explain it. The trials are as long as the run's budget allows, and judge by what they saw in it.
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

from qfleet.config.settings import Config
from qfleet.envs.arrays import MASK
from qfleet.envs.batched import BatchedEnv, GymnasiumVectorEnvs, SyncEnvs
from qfleet.envs.games import NoTeam, opposed_rewards_error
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
from qfleet.envs.metering import StepMeter
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.worker_process import MakeEnv
from qfleet.envs.workers import pickled_job, run_in_a_worker
from qfleet.errors import InputError, RunError, notify
from qfleet.seeds import own_global_generators


def run_trials(
    factory: EnvFactory, spec: Spec, config: Config, *, has_several_copies: bool, spent: int = 0
) -> int:
    """Refuses an environment that fails a trial. Where the run has workers, so do the trials.

    `has_several_copies` says that one process of the run will hold more than one. It gives the
    steps that have then been taken, with those that were `spent` before.
    """
    vectorization = config.vectorization
    has_workers = factory.has_workers(vectorization)
    if has_workers:
        pickled_job(factory.make, spec, 1, 0)  # If it cannot be sent, that is said before the run.
    if has_workers and factory.script_variables and not factory.blueprint.is_trusted:
        _warn_of_lost_variables(factory, spec)
    if has_several_copies and vectorization != "subprocess":
        # It goes on only while it is all but sure to refuse, so it may use training's steps.
        most = min(_MOST_SHARING_STEPS, (config.max_simulator_steps or math.inf) - spent)
        spent += _require_independent_copies(factory, spec, has_workers, int(most))
    if factory.is_jax or factory.blueprint.is_trusted:
        return spent
    if not (spec.agents or spec.players or factory.has_unknown_wrappers):
        return spent
    allowance = config.steps_beside_training()
    most = max(0, min(allowance // 2, allowance * 3 // 4 - spent))
    trial = functools.partial(_refusal_after_play, usual=allowance // 10, most=most)
    if has_workers:
        answer = run_in_a_worker(trial, factory.make, spec, factory.limits)
    else:
        answer = trial(factory.make, spec)
    refusal, steps = answer or (None, most)
    if isinstance(refusal, NoTeam):
        refusal.steps = spent + steps
    if refusal:
        raise refusal
    return spent + steps


def _refusal_after_play(
    make: MakeEnv, spec: Spec, usual: int, most: int
) -> tuple[InputError | None, int]:
    """Why the environment cannot be trained on, if anything, and the steps that it took to tell.

    They are about `usual`, and up to `most` for a suspect. One copy is open at a time.
    """
    meter = StepMeter(most)
    try:
        with own_global_generators(0):
            if spec.agents:
                with contextlib.closing(make(0)) as env:
                    _refuse_opposed_rewards(env, spec, meter, min(usual, _USUAL_STEPS))
            elif spec.players:
                with contextlib.closing(make(0)) as env:
                    _refuse_hidden_sides(env, spec, meter)
            else:
                _DriftTrial(functools.partial(make, 0), spec, meter, usual).refuse_drift()
    except InputError as error:
        return error, meter.count
    except Exception:  # Out of steps, or a fault that the run will meet too, and explain.
        pass
    return None, meter.count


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
_MOST_SHARING_STEPS = 3 * _SHARING_STEPS * (_SHARING_ROUNDS + 1)


def _require_independent_copies(
    factory: EnvFactory, spec: Spec, has_workers: bool, most: int
) -> int:
    """Gives the steps that it took, which are up to `most`."""
    if factory.is_jax or factory.blueprint.maker.is_trusted:
        return 0
    # Reseeded, a generator that the copies share would pass for a shared simulator.
    make = factory.make_without_reseeding
    is_shared, steps = False, 0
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
            is_shared, steps = _share_a_simulator(watched, other, spec, most)
    if has_workers:  # A step may crash its process, so none is taken in this one.
        trial = functools.partial(_new_copies_share_a_simulator, most=most)
        is_shared, steps = run_in_a_worker(trial, make, spec, factory.limits) or (False, most)
    if is_shared:
        raise InputError(
            "Copies of the environment share a simulator: stepping one changes another. "
            "Use vectorization=subprocess, which gives each a process, or max_copies=1."
        )
    return steps


def _are_one_object(envs: list[Any]) -> bool:
    """Whether any two are the same object, under any wrappers and in any vectors."""
    simulators = []
    for env in envs:
        for copy in getattr(env.unwrapped, "envs", [env]):
            simulators.append(getattr(copy.unwrapped, "adapted", copy.unwrapped))
    return len(set(map(id, simulators))) < len(simulators)


def _new_copies_share_a_simulator(make: MakeEnv, spec: Spec, most: int) -> tuple[bool, int]:
    with contextlib.closing(make(0)) as watched, contextlib.closing(make(0)) as other:
        return _share_a_simulator(watched, other, spec, most)


def _share_a_simulator(watched: Any, other: Any, spec: Spec, most: int) -> tuple[bool, int]:
    """The verdict, and the steps that it took."""
    meter = StepMeter(most)
    first, second = (SyncEnvs([env], spec, meter=meter) for env in (watched, other))
    return _disturbs(second, first, spec), meter.count


def _disturbs(second: SyncEnvs, first: SyncEnvs, spec: Spec) -> bool:
    """Whether some number always repeats when `first` plays alone, and never beside `second`."""
    usual = _numbers_shown(first, None, spec)
    if usual is None:
        return False
    suspects = np.ones(len(usual), bool)
    # In no regular order, since an environment may have a rhythm of its own.
    order = np.random.default_rng(0).permutation([True, False] * _SHARING_ROUNDS)
    for is_alone in [False, *order]:
        if first.meter.left < 2 * _SHARING_STEPS:
            break
        seen = _numbers_shown(first, None if is_alone else second, spec)
        repeats = False if seen is None or len(seen) != len(usual) else seen == usual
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
_FEWEST_STEPS = 8  # Of either, on a small budget.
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


class _DriftTrial:
    """Finds any wrapper whose output depends on what happened in earlier episodes.

    Two copies play alike. The simulator of each has played before, and the wrappers of only one.
    """

    def __init__(self, make: Callable[[], Any], spec: Spec, meter: StepMeter, usual: int) -> None:
        self._make = make
        self._spec = spec
        self._meter = meter
        self._usual = usual
        self._history: list[Call] = []

    def refuse_drift(self) -> None:
        with contextlib.closing(self._make()) as env:
            self._copies = env.num_envs if isinstance(env, VectorEnv) else 1
            each = self._usual // (2 * self._copies)
            self._last_steps = min(max(each // 6, _FEWEST_STEPS), _DRIFT_STEPS)
            seasoning = min(max(each - self._last_steps, _FEWEST_STEPS), _SEASONING_STEPS)
            if 2 * self._copies * (seasoning + self._last_steps) > self._meter.left:
                return
            layers = layers_of(env)
            with watching(layers[0], ("reset", "step"), self._note_call):
                self._play_at_random(env, 1, seasoning)
            seasoned = self._last_outputs(env)
        fresh = self._outputs_of_fresh_wrappers()
        if seasoned[-1] == fresh[-1]:
            return
        index = next(index for index in range(len(layers)) if seasoned[index] != fresh[index])
        if not is_wrapper(layers[index]):
            return
        is_noise = self._outputs_of_fresh_wrappers() != fresh
        only_counts = self._outputs_after_resets()[index] == seasoned[index]
        if not (is_noise or only_counts):  # As one does that takes its scenarios in turn.
            raise _statistics_error(type(layers[index]).__name__)

    def _outputs_of_fresh_wrappers(self) -> list[list[bytes]]:
        with contextlib.closing(self._make()) as env:
            with own_global_generators(1):
                self._repeat_history(layers_of(env)[0])
            return self._last_outputs(env)

    def _outputs_after_resets(self) -> list[list[bytes]]:
        with contextlib.closing(self._make()) as env:
            for _ in range(sum(call.method == "reset" for call in self._history)):
                self._play_at_random(env, 0, steps=0)
            return self._last_outputs(env)

    def _note_call(self, call: Call) -> None:
        self._history.append(call._replace(result=pickle.dumps(call.result[:-1])))  # Less the info.

    def _repeat_history(self, simulator: Any) -> None:
        """Makes the same calls again. It leaves an episode that goes another way, as masks may."""
        is_alike = True
        for call in self._history:
            if is_alike or call.method == "reset":
                if call.method == "step":
                    self._meter.add(self._copies)
                result = getattr(simulator, call.method)(*call.arguments, **call.keywords)
                is_alike = pickle.dumps(result[:-1]) == call.result

    def _last_outputs(self, env: Any) -> list[list[bytes]]:
        """The observations and rewards of each layer, at the end of some random play."""
        layers = layers_of(env)
        outputs: list[list[bytes]] = [[] for _ in layers]
        with contextlib.ExitStack() as stack:
            for layer, record in zip(layers, outputs, strict=True):
                note = functools.partial(_note_output, record)
                stack.enter_context(watching(layer, ("step",), note))
            self._play_at_random(env, 0, self._last_steps)
        return [record[-_COMPARED_STEPS:] for record in outputs]

    def _play_at_random(self, env: Any, seed: int, steps: int) -> None:
        spec, random = self._spec, np.random.default_rng(seed)
        envs: BatchedEnv
        if isinstance(env, VectorEnv):
            envs = GymnasiumVectorEnvs(env, spec, is_users=True, meter=self._meter)
        else:
            envs = SyncEnvs([env], spec, meter=self._meter)
        with own_global_generators(seed):
            observation = envs.reset(seed)
            for _ in range(steps):
                actions = spec.random_actions(observation, random)  # One row, if there is no mask.
                actions = np.broadcast_to(actions, (envs.count, *actions.shape[1:])).copy()
                observation = envs.step(actions).observation


def _note_output(record: list[bytes], call: Call) -> None:
    record.append(pickle.dumps(call.result[:2]))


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


# Teams whose rewards are opposed, and games that hide whose turn it is.

_SEEDS, _LONGEST_EPISODE = 20, 1000
_USUAL_STEPS, _MOST_STEPS = 1000, 20_000  # No more seeds are begun for a team, and for a suspect.
_STANDARD_ERRORS = 2
_SUSPECT, _OPPOSED = -0.3, -0.75  # Correlations of an agent's gains with those of the others.
_MOVES = 2000
_CHANCE = 1e-6


def _refuse_opposed_rewards(env: Any, spec: Spec, meter: StepMeter, usual: int) -> None:
    """Refuses a team in which the others lose what one agent gains by its actions.

    Each seed is played twice, with other actions, so that luck cancels out.
    """
    if env.unwrapped.is_cooperative:
        return
    envs = SyncEnvs([env], spec, resets=False, meter=meter)
    rewards, gains = [], []
    for seed in range(_SEEDS):
        longest = int(min(_LONGEST_EPISODE, meter.left // 2))
        if not longest:
            break
        first, second = (_rewards_of_agents(env, envs, spec, seed, x, longest) for x in range(2))
        rewards += first + second
        gains += [x - y for x, y in zip(first, second, strict=False)]
        if len(rewards) >= usual and not _may_be_opposed(np.array(rewards), np.array(gains)):
            return
        if len(rewards) >= _MOST_STEPS:
            break
    if not rewards:
        return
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


def _refuse_hidden_sides(env: Any, spec: Spec, meter: StepMeter) -> None:
    """Refuses a game whose players see the same, though a move's effect depends on its mover."""
    game, random = env.unwrapped.adapted, np.random.default_rng(0)
    envs = SyncEnvs([env], spec, meter=meter)
    # For each position, action and aspect of an outcome: what came of it for each player.
    outcomes: dict[Any, Any] = collections.defaultdict(lambda: collections.defaultdict(list))
    observation = envs.reset(0)
    for _ in range(int(min(_MOVES, meter.left))):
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


def _rewards_of_agents(
    env: Any, envs: SyncEnvs, spec: Spec, seed: int, attempt: int, longest: int
) -> list[np.ndarray]:
    """Each agent's reward at each step of one episode of random play."""
    random, rewards = np.random.default_rng([seed, attempt]), []
    with own_global_generators(seed):
        observation = envs.reset(seed)
        for _ in range(longest):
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
