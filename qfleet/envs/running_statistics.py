"""Refuses wrappers that learn as they go, such as those that normalise.

Each copy has statistics of its own, and none is saved with the policy. So the policy would be
scored on other numbers than it was trained on, and served on others again.
"""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv

from qfleet.envs.batched import SyncEnvs
from qfleet.envs.members import attributes_of, members
from qfleet.envs.spec import Spec
from qfleet.errors import InputError
from qfleet.seeds import own_global_generators

_STATISTICS = ("obs_rms", "return_rms", "ret_rms")  # As Gymnasium and Stable-Baselines3 name them.
_SWITCHES = ("_update_running_mean", "training")
_KEEP_NONE = ("qfleet.", "gymnasium.wrappers.common")
_STEPS, _STEPS_BETWEEN = 20, 100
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
    return not all(type(layer).__module__.startswith(_KEEP_NONE) for layer in _layers_of(env)[1:])


def refuse_drifting_wrappers(make: Callable[[], Any], spec: Spec) -> None:
    """Any wrapper whose output depends on earlier episodes, where that of its inside does not."""
    with contextlib.closing(make()) as env:
        layers = _layers_of(env)
        first = _last_outputs(env, spec, 0, _STEPS)
        _last_outputs(env, spec, 1, _STEPS_BETWEEN)
        again = _last_outputs(env, spec, 0, _STEPS)
    drifting = [index for index in range(len(layers)) if again[index] != first[index]]
    if not drifting or drifting[0] == 0 or again[-1] == first[-1]:
        return
    with contextlib.closing(make()) as env:
        is_noise = _last_outputs(env, spec, 0, _STEPS) != first
    if not is_noise:
        raise _refusal(type(layers[drifting[0]]).__name__)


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


def _layers_of(env: Any) -> list[Any]:
    """From the simulator outwards."""
    return [*_layers_of(env.env), env] if isinstance(env, gymnasium.Wrapper) else [env]


def _last_outputs(env: Any, spec: Spec, seed: int, steps: int) -> list[list[bytes]]:
    """The observations and rewards of each layer, at the end of some random play."""
    layers = _layers_of(env)
    outputs: list[list[bytes]] = [[] for _ in layers]
    with contextlib.ExitStack() as stack, own_global_generators(seed):
        for layer, record in zip(layers, outputs, strict=True):
            layer.step = _recording(layer.step, record)
            stack.callback(delattr, layer, "step")
        envs, random = SyncEnvs([env], spec), np.random.default_rng(seed)
        observation = envs.reset(seed)
        for _ in range(steps):
            observation = envs.step(spec.random_actions(observation, random)).observation
    return [record[-_COMPARED:] for record in outputs]


def _recording(step: Callable[[Any], Any], record: list[bytes]) -> Callable[[Any], Any]:
    def recorded(action: Any) -> Any:
        result = step(action)
        record.append(pickle.dumps(result[:2]))
        return result

    return recorded
