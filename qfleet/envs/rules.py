"""A user's rule, asked beside a batch of environments: each observation comes with its action.

The rule is asked where an environment is stepped, in a worker process too. So it sees the very
observation and info that `compare` would show it, and not the checked arrays that a run keeps.
"""

import copy
import dataclasses
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from qfleet.config import references
from qfleet.config.settings import Config
from qfleet.envs.actions import Actions, rows_of
from qfleet.envs.adapters.interface import Env
from qfleet.envs.arrays import MASK, SpecError, flags, stacked
from qfleet.envs.games import Rule
from qfleet.envs.spec import NO_TURN, Observation, Spec
from qfleet.errors import InputError, display_value

# In an info it is the rule's own action, and in a flat observation that action's index.
RULE_ACTION = "qfleet_rule_action"
NOT_ASKED = -1  # The index for an observation on which nobody acts, such as an episode's last.


def rule_of(config: Config) -> Callable[..., Any] | None:
    """The function or class that the setting `rule` names, if it names one."""
    if config.rule == references.GIVEN_IN_PYTHON:
        raise InputError("rule was a function that a config file cannot name. Give it again.")
    return None if config.rule is None else references.resolve(config.rule, "rule")


def ask_each(rule: Rule, observations: Sequence[Any], info: Mapping[str, Any]) -> list[Any]:
    """The rule's action for each agent of a team."""
    infos = [{MASK: mask} for mask in info[MASK]] if MASK in info else [{}] * len(observations)
    return list(map(rule, observations, infos))


@dataclasses.dataclass(frozen=True)
class SpecWithRule(Spec):
    """Reads the environments that `with_rule` makes: each flat observation has `RULE_ACTION` too.

    It serves only to make a batch of them, and is never stored.
    """

    @classmethod
    def of(cls, spec: Spec) -> "SpecWithRule":
        return cls(**{field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)})

    def arrays(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        return super().arrays() | {RULE_ACTION: ("int32", self.choices[:-1])}

    def stack(self, nests: Sequence[Any], infos: Sequence[dict[str, Any]]) -> Observation:
        chosen = [info.get(RULE_ACTION) for info in infos]
        return self._with_indices(super().stack(nests, infos), chosen)

    def flatten(self, nest: Any, info: dict[str, Any]) -> Observation:
        return self._with_indices(super().flatten(nest, info), info.get(RULE_ACTION, ()))

    def _with_indices(self, flat: Observation, chosen: Sequence[Any]) -> Observation:
        count = len(flat[self.fields[0].name])
        indices = np.full((count, *self.choices[:-1]), NOT_ASKED, np.int32)
        rows = [row for row, action in enumerate(chosen) if action is not None]
        if not rows:
            return flat | {RULE_ACTION: indices}
        actions = [chosen[row] for row in rows]
        if self.agents:
            actions = [action for team in actions for action in team]
        found = indices_of(actions, self.actions)
        if MASK in flat:
            masks = flat[MASK][rows].reshape(*found.shape, -1)
            if self.candidates:
                _require_listed(actions, found, masks)
            require_allowed(actions, found, masks)
        indices[rows] = found.reshape(len(rows), *indices.shape[1:])
        return flat | {RULE_ACTION: indices}


def indices_of(chosen: list[Any], actions: Actions) -> np.ndarray:
    """The index of each action that a rule has chosen. Refuses any that is no action."""
    try:
        own = (
            [actions.unnested(_as_batch_of_one(x))[0] for x in chosen] if actions.parts else chosen
        )
        return actions.encode(stacked(own, "action", actions.shape))
    except SpecError:
        if len(chosen) > 1:  # One by one, to name the culprit.
            return np.concatenate([indices_of([action], actions) for action in chosen])
        first, last = actions.for_each_env(_first_and_last(actions))
        raise InputError(
            f"The rule returned {display_value(chosen[0])}, which is not an action. The actions "
            f"go from {display_value(first)} to {display_value(last)}."
        ) from None


def _first_and_last(actions: Actions) -> np.ndarray:
    last = actions.exists.sum(axis=-1) - 1
    return np.stack([0 * last, last])


def _as_batch_of_one(nest: Any) -> Any:
    if isinstance(nest, Mapping):
        return {key: _as_batch_of_one(part) for key, part in nest.items()}
    return tuple(map(_as_batch_of_one, nest)) if isinstance(nest, tuple) else [nest]


def _require_listed(chosen: list[Any], indices: np.ndarray, masks: np.ndarray) -> None:
    """Refuses an index past the last of the candidates that can be chosen."""
    last = np.where(masks.any(axis=-1), masks.cumsum(axis=-1).argmax(axis=-1), 0)
    if (is_past := indices > last).any():
        row = is_past.argmax()
        raise InputError(
            f"The rule returned {display_value(chosen[row])}, but it must give the index of a "
            f"candidate, and the last that can be chosen there is {last[row]}."
        )


def require_allowed(chosen: list[Any], indices: np.ndarray, masks: np.ndarray) -> None:
    """Refuses a rule's action that its mask forbids, unless that allows nothing."""
    is_allowed = np.take_along_axis(masks, indices[..., None], axis=-1)[..., 0]
    is_forbidden = (masks.any(axis=-1) & ~is_allowed).reshape(len(chosen), -1).any(axis=1)
    if is_forbidden.any():
        raise InputError(
            f"The rule returned {display_value(chosen[is_forbidden.argmax()])}, which the mask "
            f"forbids there. A mask in the info reaches `def rule(observation, info)` as "
            f"info[{MASK!r}]."
        )


def with_rule(env: Env, rule: Callable[..., Any], is_team: bool) -> Env:
    """The environment or vector, with the rule's action in the info of each observation."""
    if isinstance(env, VectorEnv):
        return _VectorWithRule(env, [Asker(rule, is_team) for _ in range(env.num_envs)])
    return _WithRule(env, Asker(rule, is_team))


class Asker:
    """Asks the rule through the episodes of one environment, and explains its failures."""

    def __init__(self, given: Callable[..., Any], is_team: bool) -> None:
        self._given = given
        self._is_team = is_team
        self._rule: Rule | None = None

    def end_episode(self) -> None:
        self._rule = None

    def __call__(self, observation: Any, info: dict[str, Any]) -> Any:
        if info.get(NO_TURN):
            return None
        try:
            self._rule = self._rule or Rule("The rule", self._given)
            own = copy.deepcopy(observation)  # What a rule changes in place must not reach the run.
            return ask_each(self._rule, own, info) if self._is_team else self._rule(own, info)
        except InputError:
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise InputError(
                f"The rule raised {display_value(error)} at {place.filename}:{place.lineno}, on "
                f"the observation {display_value(observation)}. A run also asks it where other "
                "actions than its own have led."
            ) from error


class _WithRule(gymnasium.Env[Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], ask: Asker) -> None:
        self._env = env
        self._ask = ask

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self._env.reset(seed=seed)
        self._ask.end_episode()
        return observation, self._with_action(observation, info)

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        if len(result) != 5:  # It is for the batch to say so.
            return result
        observation, reward, terminated, truncated, info = result
        if not (terminated or truncated):
            info = self._with_action(observation, info)
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        self._env.close()

    def _with_action(self, observation: Any, info: Any) -> dict[str, Any]:
        return {**(info or {}), RULE_ACTION: self._ask(observation, info or {})}


class _VectorWithRule(VectorWrapper):
    """As in `compare`, all that a vector's rule finds in its info is the mask."""

    def __init__(self, env: VectorEnv, askers: list[Asker]) -> None:
        super().__init__(env)
        self._askers = askers
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._shows_last_observations = mode != AutoresetMode.SAME_STEP

    def reset(self, **keywords: Any) -> Any:
        observations, infos = self.env.reset(**keywords)
        everyone = np.ones(self.num_envs, bool)
        begins = keywords.get("options", {}).get("reset_mask", everyone)
        return observations, self._with_actions(observations, infos, ended=begins, acts=begins)

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        ended = flags(terminated, "terminated") | flags(truncated, "truncated")
        acts = ~(ended & self._shows_last_observations)
        infos = self._with_actions(observations, infos, ended, acts)
        return observations, rewards, terminated, truncated, infos

    def _with_actions(
        self, observations: Any, infos: Any, ended: np.ndarray, acts: np.ndarray
    ) -> dict[str, Any]:
        infos, chosen = infos or {}, []
        masks = rows_of(infos[MASK]) if MASK in infos else None
        for row, ask in enumerate(self._askers):
            if ended[row]:
                ask.end_episode()
            info = {} if masks is None else {MASK: masks[row]}
            chosen.append(ask(_row_of(observations, row), info) if acts[row] else None)
        return {**infos, RULE_ACTION: chosen}


def _row_of(nest: Any, row: int) -> Any:
    if isinstance(nest, Mapping):
        return {key: _row_of(part, row) for key, part in nest.items()}
    return tuple(_row_of(part, row) for part in nest) if isinstance(nest, tuple) else nest[row]
