"""A trained policy, loaded to act."""

import collections
import dataclasses
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from qfleet.actors.carry import Arrays, Carry
from qfleet.actors.forward import Forward, HostChoice
from qfleet.envs.arrays import MASK, SpecError, numbers
from qfleet.envs.rows import MOST_ROWS
from qfleet.envs.spec import DECIDER, Observation, Spec
from qfleet.errors import InputError, display_value
from qfleet.logs.serving import as_rows, flattened
from qfleet.runs.policy_file import SavedPolicy
from qfleet.system.backends import cpu_only

ALL = "all"  # As a mask, it allows every action.
_ROWS_WORTH_COMPILING = 4096  # One at a time, they take about as long as a compilation.
_LARGEST_PIECE = 1024


def load(
    run_dir: str | os.PathLike[str],
    *,
    last: bool = False,
    torso: Callable[..., Any] | None = None,
    agent: Any = None,
    discount: float | None = None,
) -> "Policy":
    """Loads the run's best policy, or with `last` the one in its newest checkpoint.

    Loading runs no code that the files name, so a run with its own `torso`, or its own class as
    `agent`, needs it again. `discount` picks one of the run's `discounts`; by default the largest.
    """
    with cpu_only():
        return Policy(SavedPolicy.read(run_dir, last), torso, agent, discount)


class Loaded(NamedTuple):
    """What a `Policy` was made from."""

    saved: SavedPolicy
    torso: Any
    agent: Any
    discount: float | None


def loaded_from(policy: "Policy") -> Loaded:
    return policy._loaded


def is_stateless(policy: "Policy") -> bool:
    """Whether it keeps nothing from step to step."""
    return not (policy._inputs.follow_steps or policy._inputs.frame_stack > 1)


def actions_for(policy: "Policy", observations: Sequence[Any], infos: Sequence[Any]) -> Any:
    """What a stateless policy does in each of several environments."""
    spec, flat = policy._spec, policy._reader.stack(observations, infos)
    scores = policy._decide(observations, flat, 0).choice.scores
    return spec.actions.for_each_env(scores.argmax(axis=-1))


class _Decision(NamedTuple):
    observation: Any  # As the caller gave it.
    carry: Carry
    choice: HostChoice


class Policy:
    """A trained policy, which acts greedily on the CPU. Get one from `qfleet.load`.

    It takes one observation as the environment gives it, or a batch: a list of them, or one with
    a leading axis on each array. For a team it takes and gives dicts by agent, as PettingZoo does.
    A policy from a table takes a dict of its columns, and gives an action as the table spells it.
    """

    def __init__(self, saved: SavedPolicy, torso: Any, agent: Any, discount: float | None) -> None:
        algorithm = saved.algorithm(torso, agent)
        if discount is not None and discount not in algorithm.discounts:
            raise InputError(
                f"discount must be one of the run's discounts, {list(algorithm.discounts)}, "
                f"not {discount}."
            )
        self._loaded = Loaded(saved, torso, agent, discount)
        self._spec = algorithm.spec
        # The environment of its training does not limit how many candidates it can choose from.
        self._reader = _ObservationReader(dataclasses.replace(self._spec, most_choices=MOST_ROWS))
        self._inputs = algorithm.inputs.for_greedy_play().with_gammas(discount)
        self._reward_scale = saved.settings["reward_scale"]
        self._forward = Forward(algorithm)
        self._params = self._forward.place(saved.params(algorithm))
        self._last: _Decision | None = None
        self._compiled_sizes: set[tuple[int, ...]] = set()
        self._rows_by_piece: collections.Counter[int] = collections.Counter()

    def __call__(self, observation: Any, action_mask: Any = None, *, reward: Any = 0) -> Any:
        """The best action, in the environment's own form. Frame stack and memory move on by one.

        A policy trained with masks needs `action_mask`, unless that is in the observation.
        "all" allows every action. A policy with memory can also use the `reward` that came with
        this observation.
        """
        flat, is_batch = self._reader.flatten(observation, action_mask)
        self._last = self._decide(observation, flat, reward)
        best = self._last.choice.scores.argmax(axis=-1)
        actions = self._spec.actions
        if self._spec.deciders:
            return dict(zip(observation, actions.for_each_env(best), strict=True))
        if is_batch:
            return actions.nested(actions.decode(best))
        return self._by_agent(actions.for_each_env(best)[0], observation)

    def q_values(self, observation: Any, action_mask: Any = None, *, reward: Any = 0) -> Any:
        """Each action's expected discounted return; minus infinity where it is masked."""
        flat, is_batch = self._reader.flatten(observation, action_mask)
        decision = self._last
        if decision is None or not _was_about(decision, observation, flat):
            decision = self._decide(observation, flat, reward)
        values = decision.choice.values / self._reward_scale
        if self._spec.deciders:
            return dict(zip(observation, values, strict=True))
        if self._spec.candidates:
            values = values[:, : self._reader.longest(observation)]
        return values if is_batch else self._by_agent(values[0], observation)

    def reset(self) -> None:
        """Starts a new episode. Only a policy with memory or a `frame_stack` needs this."""
        self._last = None

    def _decide(self, observation: Any, flat: Observation, reward: Any) -> _Decision:
        inputs, last = self._inputs, self._last
        count = len(flat[self._spec.fields[0].name])
        if last is None or is_stateless(self):
            carry = Carry.begin(inputs, flat)
        elif len(last.choice.values) != count:
            raise InputError("The batch size changed within an episode. Call reset() first.")
        else:
            action = last.choice.scores.argmax(axis=-1)
            rewards = self._rewards(reward, count) if inputs.follow_steps else np.zeros(count)
            carry, _ = last.carry.advance(inputs, action, rewards, flat, None, last.choice.state)
        return _Decision(observation, carry, self._choose(carry.shown, count))

    def _choose(self, frames: Arrays, count: int) -> HostChoice:
        """Takes a batch row by row, until batches of about its size have earned a compilation."""
        if count <= 1:
            return self._pass(frames, count)
        piece = min(_LARGEST_PIECE, 2 ** (count - 1).bit_length())
        self._rows_by_piece[piece] += count
        if self._rows_by_piece[piece] < _ROWS_WORTH_COMPILING:
            piece = 1
        choices = []
        for start in range(0, count, piece):
            rows = np.arange(start, start + piece).clip(max=count - 1)
            choices.append(self._pass({name: x[rows] for name, x in frames.items()}, piece))
        parts = zip(*choices, strict=True)
        return HostChoice._make(x[0] if x[0] is None else np.concatenate(x)[:count] for x in parts)

    def _pass(self, frames: Arrays, count: int) -> HostChoice:
        # Only compiling would open a device, so later calls are spared the guard's cost.
        sizes = (count, *(frames[name].shape[2] for name in self._spec.lists))
        if sizes in self._compiled_sizes:
            return self._forward(self._params, frames)
        with cpu_only(), jax.default_device(None):  # As it is for later calls, or they recompile.
            choice = self._forward(self._params, frames)
        self._compiled_sizes.add(sizes)
        return choice

    def _rewards(self, reward: Any, count: int) -> np.ndarray:
        try:
            given = reward
            if isinstance(reward, Mapping):  # As in training, an agent that has left still counts.
                given = sum(reward.values()) / len(self._spec.agents or reward)
            return numbers(np.broadcast_to(given, count), "reward")
        except (TypeError, ValueError, SpecError):
            raise InputError(
                "reward must be a finite number, or one for each observation: "
                f"{display_value(reward)}."
            ) from None

    def _by_agent(self, results: Any, observation: Any) -> Any:
        if not self._spec.agents:
            return results
        pairs = zip(self._spec.agents, results, strict=True)
        return {agent: result for agent, result in pairs if agent in observation}


def _was_about(decision: _Decision, observation: Any, flat: Observation) -> bool:
    """Whether this is the very observation of the decision, and has not been changed in place."""
    if observation is not decision.observation:
        return False
    newest = decision.carry.newest
    return all(np.array_equal(newest[name], x, equal_nan=True) for name, x in flat.items())


class _ObservationReader:
    """Turns each form in which a caller may give observations and masks into checked arrays."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def flatten(self, observation: Any, mask: Any) -> tuple[Observation, bool]:
        """A batch of flat observations, and whether the caller gave a batch."""
        spec = self._spec
        takes_masks = spec.mask_source == "info" or (spec.columns and spec.mask_source)
        if mask is not None and not takes_masks:
            raise InputError("This policy was not trained with masks in info, so it takes none.")
        try:
            if spec.columns:
                if found := as_rows(observation, spec):
                    rows, is_batch = found
                    return self._from_rows(rows, mask, is_batch), is_batch
                if spec.mask_source and not spec.leaves[0].path:  # A bare array has no room for it.
                    spec = dataclasses.replace(spec, mask_source="info")
            if mask is None and spec.mask_source == "info":
                raise InputError(
                    "This policy was trained with masks, and without one it might choose a "
                    f"forbidden action. Pass it, as in policy(observation, info[{MASK!r}]), or "
                    f'{MASK}="{ALL}" if every action is allowed.'
                )
            if spec.agents:
                return self._from_team(observation, mask), False
            if spec.deciders:
                return self._from_deciders(observation, mask), True
            if spec.lists:
                return self._from_lists(observation, mask)
            return self._from_nests(spec, observation, mask)
        except SpecError as error:
            raise InputError(f"The policy cannot take this observation: {error}") from None

    def stack(self, observations: Sequence[Any], infos: Sequence[Any]) -> Observation:
        try:
            return self._spec.stack(observations, infos)
        except SpecError as error:
            raise InputError(f"The policy cannot take this observation: {error}") from None

    def longest(self, observation: Any) -> int:
        """The most candidates that any of the observations has."""
        reader = self._spec.readers[str(self._spec.candidates)]
        return max(map(reader.length, self._batch_with_lists(observation) or [observation]))

    def _from_lists(self, observation: Any, mask: Any) -> tuple[Observation, bool]:
        """Reads observations that hold lists of rows, which may differ in length."""
        batch = self._batch_with_lists(observation)
        nests = batch or [observation]
        masks = mask if batch else [mask]
        if _allows_all(mask):
            masks = self._full_mask((len(nests),))
        infos = [{}] if mask is None else [{MASK: row} for row in masks]
        return self._spec.stack(nests, infos), bool(batch)

    def _batch_with_lists(self, observation: Any) -> list[Any] | None:
        """The observations one by one, if the caller gave several."""
        field = next(iter(self._spec.lists.values()))
        if field.path and isinstance(observation, list):
            is_nest = observation and isinstance(observation[0], tuple | Mapping)
            return observation if is_nest and not isinstance(field.path[0], int) else None
        rows = None if field.role or field.row[0].path else field.pick(observation)
        if not (isinstance(rows, np.ndarray) and rows.ndim == 2 + len(field.row[0].shape)):
            return None
        return [jax.tree.map(operator.itemgetter(i), observation) for i in range(len(rows))]

    def _from_rows(self, rows: Any, mask: Any, is_batch: bool) -> Observation:
        """Reads rows of a table."""
        if _allows_all(mask):
            mask = self._full_mask((len(rows),) if is_batch else ())
        if mask is not None and not is_batch:
            mask = [mask]
        return flattened(rows, mask, self._spec)

    def _from_team(self, observations: Any, masks: Any) -> Observation:
        spec, present = self._spec, []
        if isinstance(observations, Mapping):
            present = [agent for agent in spec.agents if agent in observations]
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

    def _from_deciders(self, observations: Any, masks: Any) -> Observation:
        names = self._spec.deciders
        if not (isinstance(observations, Mapping) and observations.keys() <= set(names)):
            raise SpecError(f"it must be a dict with keys among {list(names)}.")
        if _allows_all(masks):
            masks = dict.fromkeys(observations, self._full_mask(()))
        if not isinstance(masks, Mapping | None):
            raise SpecError(f"its {MASK} is a dict by agent too.")
        infos: list[dict[str, Any]] = [{DECIDER: names.index(agent)} for agent in observations]
        if masks is not None:
            infos = [x | {MASK: masks.get(names[x[DECIDER]])} for x in infos]
        return self._spec.stack(list(observations.values()), infos)

    def _from_nests(self, spec: Spec, observation: Any, mask: Any) -> tuple[Observation, bool]:
        """Reads one observation, a list of them, or one with a leading axis on each array."""
        field = spec.leaves[0]
        is_list = self._is_list_of_nests(observation)
        picked = [field.pick(nest) for nest in observation] if is_list else field.pick(observation)
        try:
            leaf = np.asarray(picked)
        except ValueError:
            raise SpecError(
                "its parts differ in shape. Of what reset or step gives, pass only the first."
            ) from None
        is_batch = leaf.ndim == len(field.shape) + 1
        if _allows_all(mask):
            mask = self._full_mask((len(leaf),) if is_batch else ())
        info = {} if mask is None else {MASK: mask}
        if is_list:
            infos = [{MASK: row} for row in info.get(MASK, ())] or [{}]
            return spec.stack(observation, infos), True
        if is_batch:
            return spec.flatten(observation, info), True
        return spec.stack([observation], [info]), False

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


def _allows_all(mask: Any) -> bool:
    return isinstance(mask, str) and mask == ALL
