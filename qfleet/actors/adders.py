"""Turns the steps of many environments into blocks of n-step transitions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qfleet.envs.batched import Step
from qfleet.envs.spec import GAMMA, Observation, Spec
from qfleet.envs.stacking import FrameStack
from qfleet.losses.returns import learned_reward, sum_window
from qfleet.replay.table import Block, Layout
from qfleet.settings.config import Config


def transition_layout(
    spec: Spec, frame_stack: int, single_steps: int = 0, shows_gamma: bool = False
) -> Layout:
    """Each item also holds its first `single_steps` steps one by one."""
    action = spec.choices[:-1]
    pointers = {"s_tm1": frame_stack, "s_t": frame_stack}
    fields = {"a_tm1": f"{action or ''}int32", "r_t": "float32", "discount_t": "float32"}
    if single_steps:
        pointers["steps_s_t"] = single_steps * frame_stack
        fields["steps_a_tm1"] = f"{(single_steps, *action)}int32"
        fields |= dict.fromkeys(["steps_r_t", "steps_discount_t"], f"{(single_steps,)}float32")
    gamma = {GAMMA: ("float32", ())} if shows_gamma else {}
    return Layout(spec.arrays() | gamma, pointers, fields)


def block_builder(
    config: Config, writer: int, first: Observation, gammas: np.ndarray, single_steps: int
) -> "NStepAdder":
    return NStepAdder(
        writer,
        first,
        n_step=config.n_step,
        discount=gammas,
        frame_stack=config.frame_stack,
        reward_clip=config.reward_clip,
        reward_scale=config.reward_scale,
        single_steps=single_steps,
    )


class _Rows(NamedTuple):
    """One-step transitions, [time, environments], with observations given by number."""

    s_tm1: np.ndarray
    a_tm1: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    s_t: np.ndarray
    ended: np.ndarray
    unsent: np.ndarray
    q_tm1: np.ndarray
    v_t: np.ndarray


class NStepAdder:
    """Steps whose n-step window is still open are carried over to the next block."""

    def __init__(
        self,
        writer: int,
        first: Observation,
        *,
        n_step: int,
        discount: float | np.ndarray,
        frame_stack: int = 1,
        reward_clip: float | None = None,
        reward_scale: float = 1.0,
        single_steps: int = 0,
    ) -> None:
        self._writer = writer
        self._n_step = n_step
        self._discount = discount  # One gamma, or one for each environment.
        self._single_steps = np.arange(single_steps)
        self._reward_clip = reward_clip
        self._reward_scale = reward_scale
        self._observations: list[Observation] = []
        self._next_number = self._block_start = 0
        # Stacking the numbers just as the actor stacks the frames keeps the two alike.
        self._numbers = FrameStack({"": self._number(first)}, frame_stack)
        self._steps: list[tuple[np.ndarray, ...]] = []
        self._carried: _Rows | None = None

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, actions: np.ndarray, step: Step) -> None:
        s_tm1 = self._numbers.frames[""]
        s_t = self._numbers.push({"": self._number(step.observation)}, step.first)[""]
        if step.final_observation is not None:
            s_t = s_t.copy()
            s_t[step.ended, :-1] = s_tm1[step.ended, 1:]
            s_t[step.ended, -1] = self._number(step.final_observation)
        row = (s_tm1, actions, step.reward, step.discount, s_t, step.ended, step.taken)
        self._steps.append(row)

    def restart(self, first: Observation) -> None:
        """Begins new episodes from outside. Any that were under way count as truncated."""
        count = len(self._numbers.frames[""])
        if self._steps:
            *before, _, taken = self._steps[-1]
            self._steps[-1] = (*before, np.ones(count, bool), taken)
        elif self._carried is not None:
            self._carried.ended[-1:] = True
        self._numbers.push({"": self._number(first)}, np.ones(count, bool))

    def build(
        self,
        q_values: np.ndarray | None = None,
        priority: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    ) -> Block:
        """The transitions completed since the last block.

        `q_values` holds the actor's values before each step added and after the last. From them,
        `priority` is given each item's n-step target and its value.
        """
        rows = self._rows(q_values)
        length = len(rows.ended)
        starts = np.arange(length)[:, None]
        window = np.minimum(starts + np.arange(self._n_step), length - 1)
        reward, discount, ended = (
            column[window].swapaxes(1, 2) for column in (rows.reward, rows.discount, rows.ended)
        )
        returns = sum_window(reward, discount, ended)
        closed = ended.any(axis=-1) | (starts + self._n_step <= length)

        time, env = items = (closed & rows.unsent).nonzero()
        last = (time + returns.steps[items] - 1, env)
        r_t, discount_t = returns.r_t[items], returns.discount_t[items]
        targets = r_t + discount_t * rows.v_t[last]
        pointers = {"s_tm1": rows.s_tm1[items], "s_t": rows.s_t[last]}
        fields = {"a_tm1": rows.a_tm1[items], "r_t": r_t, "discount_t": discount_t}
        if len(self._single_steps):
            wanted = time[:, None] + self._single_steps
            each = (np.minimum(wanted, last[0][:, None]), env[:, None])
            inside, width = wanted == each[0], len(self._single_steps) * rows.s_t.shape[-1]
            pointers["steps_s_t"] = rows.s_t[each].reshape(-1, width)
            fields["steps_a_tm1"] = rows.a_tm1[each]
            fields["steps_r_t"] = rows.reward[each] * inside
            fields["steps_discount_t"] = np.where(inside, rows.discount[each], 1)

        rows = rows._replace(unsent=rows.unsent & ~closed)
        self._carried = _Rows(*(column[max(0, length - self._n_step + 1) :] for column in rows))
        block = Block(
            self._writer,
            self._block_start,
            keep_from=int(self._carried.s_tm1.min(initial=self._numbers.frames[""].min())),
            observations={
                name: np.concatenate([part[name] for part in self._observations])
                for name in self._observations[0]
            },
            pointers=pointers,
            fields=fields,
            priorities=priority(targets, rows.q_tm1[items]) if priority else None,
        )
        self._observations, self._steps, self._block_start = [], [], self._next_number
        return block

    def _rows(self, q_values: np.ndarray | None) -> _Rows:
        s_tm1, a_tm1, reward, discount, s_t, ended, taken = map(
            np.array, zip(*self._steps, strict=True)
        )
        q_tm1 = v_t = np.zeros(reward.shape)
        if q_values is not None:
            q_tm1 = np.take_along_axis(q_values[:-1], a_tm1[..., None], axis=-1)[..., 0]
            values = q_values.max(axis=-1)
            if inner := tuple(range(2, values.ndim)):  # Agents and branches.
                q_tm1, values = q_tm1.mean(axis=inner), values.mean(axis=inner)
            # No forward pass saw a final observation; the one before it stands in.
            v_t = np.where(ended, values[:-1], values[1:])
        reward = learned_reward(reward, self._reward_clip, self._reward_scale)
        discount = discount * self._discount
        rows = _Rows(s_tm1, a_tm1, reward, discount, s_t, ended, taken, q_tm1, v_t)
        if self._carried is None:
            return rows
        return _Rows(*map(np.concatenate, zip(self._carried, rows, strict=True)))

    def _number(self, observation: Observation) -> np.ndarray:
        self._observations.append(observation)
        start = self._next_number
        self._next_number += len(next(iter(observation.values())))
        return np.arange(start, self._next_number)
