"""Many environments stepped together, with each way of resetting brought to one form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from qfleet.envs.actions import rows_of
from qfleet.envs.amounts import amounts_in, infos_of_vector
from qfleet.envs.arrays import MASK, SpecError, flags, numbers
from qfleet.envs.metering import StepMeter
from qfleet.envs.ragged import concatenated
from qfleet.envs.spec import DISCOUNT, NO_TURN, Observation, Spec
from qfleet.envs.timing import DURATION, EVENTS, UNTIMED, Events, durations_in
from qfleet.errors import display_value
from qfleet.seeds import derive_seed

_NOTHING = Events()
_FIVE_VALUES = "step must return observation, reward, terminated, truncated, info."


class Step(NamedTuple):
    """The outcome of one action in each environment."""

    observation: Observation  # What to act on next.
    first: np.ndarray  # That observation begins an episode.
    taken: np.ndarray  # False where the environment ignored the action, as when it only reset.
    reward: np.ndarray
    discount: np.ndarray  # 0 on termination; a time limit leaves it at 1.
    ended: np.ndarray  # Terminated or truncated.
    final_observation: Observation | None  # One row for each environment that ended.
    duration: np.ndarray | None = None  # If any environment has told it. It is not checked yet.
    events: list[Events] | None = None  # In a simulation.
    amounts: np.ndarray | None = None  # [environments, measured names]; NaN where one is absent.


class BatchedEnv(Protocol):
    """`count` environments that take action indices, and reset by themselves when they end."""

    count: int

    @property
    def meter(self) -> StepMeter: ...

    @property
    def can_rest(self) -> bool:
        """False for a vector, which steps as one."""

    def reset(self, seed: int) -> Observation: ...

    def step(self, actions: np.ndarray) -> Step: ...

    def rest(self, resting: np.ndarray) -> None:
        """Steps these copies no more until the next reset, if it can. Their rows mean nothing."""

    def close(self) -> None: ...


class SyncEnvs:
    """Steps environments one after another, and resets each as soon as it ends, if it `resets`.

    If they are part of a larger batch, `numbers` are their places in it, which choose their seeds.
    The `measured` names are read from each info.
    """

    can_rest = True

    def __init__(
        self,
        envs: Sequence[gymnasium.Env[Any, Any]],
        spec: Spec,
        resets: bool = True,
        numbers: Sequence[int] = (),
        meter: StepMeter | None = None,
        measured: Sequence[str] = (),
    ) -> None:
        self._measured = measured
        self._envs, self._resets, self._numbers = envs, resets, numbers or range(len(envs))
        self._spec = spec
        self._has_events = spec.has_events
        self.count = len(envs)
        self.meter = meter or StepMeter()
        self._stepped = list(range(self.count))
        self._idle_results: list[Any] = [None] * self.count  # What a copy gives while it rests.
        self._all, self._none = np.ones(self.count, bool), np.zeros(self.count, bool)
        self._undiscounted = np.ones(self.count)
        for shared_by_steps in (self._all, self._none, self._undiscounted):
            shared_by_steps.flags.writeable = False

    def reset(self, seed: int) -> Observation:
        seeds = [derive_seed(seed, "env", number) for number in self._numbers]
        resets = [env.reset(seed=x) for env, x in zip(self._envs, seeds, strict=True)]
        observation = self._stack_resets(resets)
        self._stepped = list(range(self.count))
        self._idle_results = [(nest, 0.0, False, False, info) for nest, info in resets]
        return observation

    def rest(self, resting: np.ndarray) -> None:
        self._stepped = np.flatnonzero(~resting).tolist()

    def step(self, actions: np.ndarray) -> Step:
        results = self._step_each(self._spec.actions.for_each_env(actions))
        try:
            nests, rewards, terminations, truncations, given = zip(*results, strict=True)
        except (TypeError, ValueError):
            raise SpecError(_FIVE_VALUES) from None
        infos = _as_dicts(given)
        observation = self._spec.stack(nests, infos)
        discount, ended, final, taken = self._undiscounted, self._none, None, self._all
        if _may_hold_true(terminations + truncations):
            terminated = flags(terminations, "terminated")
            ended = terminated | flags(truncations, "truncated")
        if ended is not self._none and ended.any():
            discount, finished = np.array(~terminated, np.float64), ended.nonzero()[0]
            final = _rows(observation, finished)
            if no_turn := [i for i in finished.tolist() if NO_TURN in (infos[i] or ())]:
                taken = taken.copy()
                taken[no_turn] = False
            if self._resets:
                _put(
                    observation,
                    finished,
                    self._stack_resets([self._envs[i].reset(seed=None) for i in finished.tolist()]),
                )
        if self._stepped and DISCOUNT in infos[self._stepped[0]]:
            discount = np.array([info.get(DISCOUNT, 1) for info in infos], np.float64)
        reward, events = numbers(rewards, "reward"), None
        if self._has_events:
            events = [info.get(EVENTS, _NOTHING) for info in infos]
        return Step(
            observation,
            ended if self._resets else self._none,
            taken,
            reward,
            discount,
            ended,
            final,
            durations_in(infos),
            events,
            np.array([amounts_in(x, self._measured) for x in infos]) if self._measured else None,
        )

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _step_each(self, actions: Sequence[Any]) -> list[Any]:
        results, stepped = self._idle_results.copy(), self._stepped
        self.meter.add(len(stepped))
        for index in stepped:
            try:
                results[index] = self._envs[index].step(actions[index])
            except BaseException:  # The copies after this one are spared.
                self.meter.count -= sum(later > index for later in stepped)
                raise
        return results

    def _stack_resets(self, resets: Sequence[tuple[Any, dict[str, Any]]]) -> Observation:
        nests, infos = zip(*resets, strict=True)
        return self._spec.stack(nests, _as_dicts(infos))


class GymnasiumVectorEnvs:
    """A Gymnasium vector environment in any of its three autoreset modes.

    A copy that only resets takes no step, unless the vector `is_users`: qfleet cannot see into one
    that a user wrote, so each call counts for every copy.
    """

    can_rest = False

    def __init__(
        self,
        env: VectorEnv,
        spec: Spec,
        is_users: bool = False,
        meter: StepMeter | None = None,
        measured: Sequence[str] = (),
    ) -> None:
        self._measured = measured
        self.meter = meter or StepMeter()
        self._counts_resets = is_users and not hasattr(env.unwrapped, "env_fns")
        self._env = env
        self._spec = spec
        # Gymnasium's own classes share one metadata dict between instances; ask them directly.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self.count = env.num_envs
        self._resetting = np.zeros(self.count, bool)

    def reset(self, seed: int) -> Observation:
        self._resetting = np.zeros(self.count, bool)
        return self._flatten(*self._env.reset(seed=seed))

    def rest(self, resting: np.ndarray) -> None:
        """Does nothing, since a vector steps all its copies."""

    def step(self, actions: np.ndarray) -> Step:
        spared = 0 if self._counts_resets else int(np.count_nonzero(self._resetting))
        self.meter.add(self.count - spared)
        result = self._env.step(self._own(actions))
        if len(result) != 5:
            raise SpecError(_FIVE_VALUES)
        nest, reward, terminated, truncated, info = result
        info = info or {}
        observation = self._flatten(nest, info)
        terminated = flags(terminated, "terminated")
        ended = terminated | flags(truncated, "truncated")
        first, taken = ended, ~self._resetting
        if self._mode == AutoresetMode.NEXT_STEP:
            first, self._resetting = self._resetting, ended

        final = None
        if (finished := ended.nonzero()[0]).size:
            final = _rows(observation, finished)
            if self._mode == AutoresetMode.SAME_STEP:
                final = self._final_from(info, finished)
            elif self._mode == AutoresetMode.DISABLED:
                fresh = self._flatten(*self._env.reset(options={"reset_mask": ended.copy()}))
                _put(observation, finished, _rows(fresh, finished))
        reward = np.where(taken, numbers(reward, "reward"), 0.0)
        if NO_TURN in info:
            taken &= ~info[NO_TURN]
        discount = np.array(info.get(DISCOUNT, ~terminated), np.float64)
        duration = amounts = None
        if DURATION in info or "final_info" in info:
            duration = durations_in(infos_of_vector(info, [DURATION], self.count))
        if self._measured:
            infos = infos_of_vector(info, self._measured, self.count)
            amounts = np.array([amounts_in(x, self._measured) for x in infos], np.float64)
            amounts[~taken] = np.nan
        return Step(
            observation, first, taken, reward, discount, ended, final, duration, None, amounts
        )

    def close(self) -> None:
        # A subprocess may be in the middle of a step that never ends.
        is_async = isinstance(self._env.unwrapped, gymnasium.vector.AsyncVectorEnv)
        self._env.close(**({"timeout": 2} if is_async else {}))

    def _own(self, actions: np.ndarray) -> Any:
        return self._spec.actions.nested(self._spec.actions.decode(actions))

    def _flatten(self, nest: Any, info: Any) -> Observation:
        return self._spec.flatten(nest, info or {})

    def _final_from(self, info: dict[str, Any], finished: np.ndarray) -> Observation:
        if "final_obs" not in info:
            raise SpecError("info['final_obs'] is missing, though an episode ended.")
        masks = info.get("final_info", {}).get(MASK)
        rows = None if masks is None else rows_of(masks)
        infos = [{} if rows is None else {MASK: rows[i]} for i in finished]
        return self._spec.stack([info["final_obs"][i] for i in finished], infos)


def joined(parts: Sequence[Any]) -> Any:
    """Observations, steps or moves of several batches, as those of one."""
    if isinstance(parts[0], Step) and any(step.duration is not None for step in parts):
        parts = [x._replace(duration=_durations_of(x)) for x in parts]
    parts = [part for part in parts if part is not None]
    if len(parts) <= 1:
        return parts[0] if parts else None
    if isinstance(parts[0], dict):
        return {name: joined([part[name] for part in parts]) for name in parts[0]}
    if isinstance(parts[0], tuple):
        return type(parts[0])(*map(joined, zip(*parts, strict=True)))
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    return concatenated(parts)


def _durations_of(step: Step) -> np.ndarray:
    return np.full(len(step.reward), UNTIMED) if step.duration is None else step.duration


def _may_hold_true(values: tuple[Any, ...]) -> bool:
    try:
        return any(values)
    except (ValueError, RuntimeError):  # Arrays of NumPy or PyTorch.
        return True


def _as_dicts(infos: Sequence[Any]) -> Sequence[Any]:
    """The infos, with None as an empty dict. Only the first is checked, since few are read."""
    if isinstance(infos[0], dict):
        return infos
    if not isinstance(infos[0], Mapping | None) and infos[0] not in ([], (), ""):
        raise SpecError(f"info is not a dict: {display_value(infos[0])}.")
    return [info or {} for info in infos]


def _rows(observation: Observation, rows: np.ndarray) -> Observation:
    return {name: array[rows] for name, array in observation.items()}


def _put(observation: Observation, rows: np.ndarray, values: Observation) -> None:
    for name, array in observation.items():
        new = values[name]
        if new.shape[1:] != array.shape[1:]:  # It is ragged.
            both = concatenated([array, new])
            observation[name] = array = both[: len(array)]
            new = both[len(array) :]
        array[rows] = new
