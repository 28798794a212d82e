"""Refuses wrappers that learn as they go, such as those that normalise.

Each copy has statistics of its own, and none is saved with the policy. So the policy would be
scored on other numbers than it was trained on, and served on others again.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from qfleet.envs.batched import BatchedEnv, GymnasiumVectorEnvs, SyncEnvs
from qfleet.envs.members import attributes_of, members
from qfleet.envs.spec import Spec
from qfleet.envs.wrapping import Call, is_wrapper, layers_of, watching
from qfleet.errors import InputError
from qfleet.seeds import own_global_generators

_STATISTICS = ("obs_rms", "return_rms", "ret_rms")  # As Gymnasium and Stable-Baselines3 name them.
_SWITCHES = ("_update_running_mean", "training")
_KEEP_NONE = ("qfleet.", "gymnasium.wrappers.common", "gymnasium.vector.")
_STEPS_BEFORE, _STEPS = 100, 20
_COMPARED = 4  # Of the last steps. At first a wrapper may still show the episode before.


def refuse_known_normalisers(env: Any) -> None:
    """Wherever they are within `env`, unless their statistics are frozen."""
    for member in members(env):
        attributes = attributes_of(member)
        is_frozen = any(attributes.get(switch) is False for switch in _SWITCHES)
        if any(name in attributes for name in _STATISTICS) and not is_frozen:
            raise _refusal(type(member).__name__)
        if issubclass(type(member), AsyncVectorEnv):
            _refuse_in_processes(member)


def may_drift(env: Any) -> bool:
    """Whether it has any wrapper that is not known to keep nothing."""
    return not all(type(layer).__module__.startswith(_KEEP_NONE) for layer in layers_of(env)[1:])


def refuse_drifting_wrappers(make: Callable[[], Any], spec: Spec) -> None:
    """Any wrapper whose output depends on what happened in earlier episodes.

    Two copies play alike. The simulator of each has played before, and the wrappers of only one.
    """
    history: list[Call] = []
    with contextlib.closing(make()) as env:
        layers = layers_of(env)
        with watching(layers[0], ("reset", "step"), functools.partial(_note_call, history)):
            _play(env, spec, 1, _STEPS_BEFORE)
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
        raise _refusal(type(layers[index]).__name__)


def _refusal(wrapper: str) -> InputError:
    return InputError(
        f"{wrapper} keeps running statistics. They differ in each copy of the environment and are "
        "not saved with the policy, so no score would hold for it. Take it out of env or wrappers: "
        "qfleet has normalize_observations, normalize_rewards and novelty_bonus for such jobs."
    )


def _refuse_in_processes(vector: AsyncVectorEnv) -> None:
    for statistics, wrapper in (
        ("obs_rms", "NormalizeObservation"),
        ("return_rms", "NormalizeReward"),
    ):
        names = (statistics, "update_running_mean")
        has_both = all(vector.call("has_wrapper_attr", name)[0] for name in names)
        if has_both and vector.get_attr("update_running_mean")[0]:
            raise _refusal(wrapper)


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
            _play(env, spec, 0, steps=0)
        return _last_outputs(env, spec)


def _note_call(history: list[Call], call: Call) -> None:
    history.append(call._replace(result=pickle.dumps(call.result[:-1])))  # Less the info.


def _repeat(history: list[Call], simulator: Any) -> None:
    """An episode that goes another way is left, since its actions may no longer be allowed."""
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
        _play(env, spec, 0, _STEPS)
    return [record[-_COMPARED:] for record in outputs]


def _note_output(record: list[bytes], call: Call) -> None:
    record.append(pickle.dumps(call.result[:2]))


def _play(env: Any, spec: Spec, seed: int, steps: int) -> None:
    is_vector, random = isinstance(env, VectorEnv), np.random.default_rng(seed)
    envs: BatchedEnv = GymnasiumVectorEnvs(env, spec) if is_vector else SyncEnvs([env], spec)
    with own_global_generators(seed):
        observation = envs.reset(seed)
        for _ in range(steps):
            actions = spec.random_actions(observation, random)  # One row, unless there are masks.
            actions = np.broadcast_to(actions, (envs.count, *actions.shape[1:])).copy()
            observation = envs.step(actions).observation
