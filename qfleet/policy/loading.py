"""A trained policy, loaded to act."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from qfleet.actors.context import Context
from qfleet.actors.forward import Choice, Forward
from qfleet.envs.arrays import MASK, SpecError, numbers
from qfleet.envs.spec import LAST_ACTION, LAST_REWARD, STATE, Observation
from qfleet.envs.stacking import FrameStack
from qfleet.errors import InputError
from qfleet.policy.columns import as_rows, flattened
from qfleet.runs.policy_file import SavedPolicy
from qfleet.system.backends import cpu_only

ALL = "all"  # As a mask, it allows every action.


def load(
    run_dir: str | os.PathLike[str],
    *,
    last: bool = False,
    torso: Callable[..., Any] | None = None,
    agent: Any = None,
    discount: float | None = None,
) -> "Policy":
    """The run's best policy, or with `last` the one in its newest checkpoint.

    Loading runs no code that the files name, so a run with its own `torso`, or its own class as
    `agent`, needs it again. `discount` picks one of the run's `discounts`; by default the largest.
    """
    with cpu_only():
        return Policy(SavedPolicy.read(run_dir, last), torso, agent, discount)


def _allows_all(mask: Any) -> bool:
    return isinstance(mask, str) and mask == ALL


class _Decision(NamedTuple):
    observation: Any  # As the caller gave it.
    stack: FrameStack
    choice: Choice


class Policy:
    """Acts greedily, on the CPU. Get one from `qfleet.load`.

    It takes one observation as the environment gives it, or a batch: a list of them, or one with
    a leading axis on each array. For a team it takes and gives dicts by agent, as PettingZoo does.
    One from a table takes a dict of its columns, and gives an action as the table spells it.
    """

    def __init__(self, saved: SavedPolicy, torso: Any, agent: Any, discount: float | None) -> None:
        algorithm = saved.algorithm(torso, agent)
        if discount is not None and discount not in algorithm.discounts:
            raise InputError(
                f"discount must be one of the run's discounts, {list(algorithm.discounts)}, "
                f"not {discount}."
            )
        self._discount = discount
        self._spec = algorithm.spec
        self._action_shape = algorithm.last_action_shape
        self._depth = algorithm.frame_stack
        self._reward_scale = saved.settings["reward_scale"]
        self._forward = Forward(algorithm)
        self._params = self._forward.place(saved.params(algorithm))
        self._last: _Decision | None = None
        self._compiled_sizes: set[int] = set()

    def __call__(self, observation: Any, action_mask: Any = None, *, reward: Any = 0) -> Any:
        """The best action, in the environment's own form. Frame stack and memory move on by one.

        One that was trained with masks needs `action_mask`, unless that is in the observation.
        "all" allows every action. A policy with memory can also use the `reward` that came with
        this observation.
        """
        flat, is_batch = self._flatten(observation, action_mask)
        self._last = self._decide(observation, flat, reward)
        best = self._last.choice.scores.argmax(axis=-1)
        actions = self._spec.actions
        if is_batch:
            return actions.nested(actions.decode(best))
        return self._by_agent(actions.for_each_env(best)[0], observation)

    def q_values(self, observation: Any, action_mask: Any = None, *, reward: Any = 0) -> Any:
        """Each action's expected discounted return; minus infinity where it is masked."""
        (flat, is_batch), decision = self._flatten(observation, action_mask), self._last
        was_just_acted_on = (
            decision is not None
            and observation is decision.observation
            and all(
                np.array_equal(decision.stack.frames[n][:, -1], x, True) for n, x in flat.items()
            )
        )
        if decision is None or not was_just_acted_on:
            decision = self._decide(observation, flat, reward)
        values = decision.choice.values / self._reward_scale
        return values if is_batch else self._by_agent(values[0], observation)

    def reset(self) -> None:
        """Starts a new episode. Only a policy with memory or a `frame_stack` needs this."""
        self._last = None

    def _decide(self, observation: Any, flat: Observation, reward: Any) -> _Decision:
        count, remembers = len(flat[self._spec.fields[0].name]), self._action_shape is not None
        last = self._last if remembers or self._depth > 1 else None
        if last and len(last.choice.values) != count:
            raise InputError("The batch size changed within an episode. Call reset() first.")
        gammas = None if self._discount is None else np.full(count, self._discount)
        flat, state = Context(self._action_shape, gammas).first(flat), {}
        if last and remembers:
            state[STATE] = last.choice.state
            flat[LAST_ACTION][:] = last.choice.scores.argmax(axis=-1)
            flat[LAST_REWARD][:] = self._rewards(reward, count)
        stack = FrameStack(flat, self._depth)
        stack.frames = last.stack.peek(flat) if last else stack.frames
        return _Decision(observation, stack, self._choose(stack.frames | state, count))

    def _choose(self, frames: Observation, count: int) -> Choice:
        """Only compiling would open a device, so later calls are spared the guard's cost."""
        if count in self._compiled_sizes:
            return self._forward(self._params, frames)
        with cpu_only(), jax.default_device(None):  # As it is for later calls, or they recompile.
            choice = self._forward(self._params, frames)
        self._compiled_sizes.add(count)
        return choice

    def _rewards(self, reward: Any, count: int) -> np.ndarray:
        try:
            given = reward
            if isinstance(reward, Mapping):  # As in training, an agent that has left still counts.
                given = sum(reward.values()) / len(self._spec.agents or reward)
            return numbers(np.broadcast_to(given, count), "reward")
        except (TypeError, ValueError, SpecError):
            raise InputError(
                f"reward must be a finite number, or one for each observation: {reward!r}."
            ) from None

    def _by_agent(self, results: Any, observation: Any) -> Any:
        if not self._spec.agents:
            return results
        pairs = zip(self._spec.agents, results, strict=True)
        return {agent: result for agent, result in pairs if agent in observation}

    def _flatten_team(self, observations: Any, masks: Any) -> Observation:
        spec = self._spec
        present = [
            a for a in spec.agents if isinstance(observations, Mapping) and a in observations
        ]
        if not present:
            raise SpecError(f"a team's is a dict with keys among {list(spec.agents)}.")
        if _allows_all(masks):
            masks = dict.fromkeys(present, self._full_mask(()))
        if not isinstance(masks, Mapping | None):
            raise SpecError(f"a team's {MASK} is a dict by agent too.")
        # Each agent acts on its own observation, so any other will do for one that has left.
        sources = [agent if agent in present else present[0] for agent in spec.agents]
        info = {} if masks is None else {MASK: [masks.get(agent) for agent in sources]}
        return spec.stack([[observations[agent] for agent in sources]], [info])

    def _flatten(self, observation: Any, mask: Any) -> tuple[Observation, bool]:
        spec, field = self._spec, self._spec.leaves[0]
        if (
            mask is not None
            and spec.mask_source != "info"
            and not (spec.columns and spec.mask_source)
        ):
            raise InputError("This policy was not trained with masks in info, so it takes none.")
        try:
            if spec.columns and (found := as_rows(observation, spec)):
                rows, is_batch = found
                if _allows_all(mask):
                    mask = self._full_mask((len(rows),) if is_batch else ())
                return flattened(rows, mask if is_batch or mask is None else [mask], spec), is_batch
            if spec.columns and spec.mask_source and not field.path:
                spec = dataclasses.replace(spec, mask_source="info")
            if mask is None and spec.mask_source == "info":
                raise InputError(
                    "This policy was trained with masks, and without one it might choose a "
                    f"forbidden action. Pass it, as in policy(observation, info[{MASK!r}]), or "
                    f'{MASK}="{ALL}" if every action is allowed.'
                )
            if spec.agents:
                return self._flatten_team(observation, mask), False
            is_list = self._is_list_of_nests(observation)
            leaf = np.asarray(
                [field.pick(nest) for nest in observation] if is_list else field.pick(observation)
            )
            is_batch = leaf.ndim == len(field.shape) + 1
            if _allows_all(mask):
                mask = self._full_mask(leaf.shape[:is_batch])
            info = {} if mask is None else {MASK: mask}
            if is_list:
                infos = [{MASK: row} for row in info.get(MASK, ())] or [{}]
                return spec.stack(observation, infos), True
            if is_batch:
                return spec.flatten(observation, info), True
            return spec.stack([observation], [info]), False
        except SpecError as error:
            raise InputError(f"The policy cannot take this observation: {error}") from None

    def _full_mask(self, leading: tuple[int, ...]) -> np.ndarray:
        actions, by_dimension = self._spec.actions, self._spec.mask_layout == "dimensions"
        size = sum(actions.sizes) if by_dimension else actions.exists.sum()
        return np.ones((*leading, size), bool)

    def _is_list_of_nests(self, observation: Any) -> bool:
        field = self._spec.leaves[0]
        if not (field.path and isinstance(observation, list) and observation):
            return False
        is_nest = isinstance(observation[0], tuple | Mapping)
        return is_nest and np.shape(field.pick(observation[0])) == field.shape
