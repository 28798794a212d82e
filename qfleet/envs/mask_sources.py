"""Finds an environment's action mask, wherever another library would look for it."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from qfleet.envs.arrays import MASK
from qfleet.errors import notify

# Of PettingZoo and RLlib, sb3-contrib, Tianshou, and RLlib's parametric actions.
_KEYS = (MASK, "action_masks", "mask", "valid_avail_actions_mask")
_METHODS = ("action_masks", MASK)


def find_mask(env: Any, observation: Any, info: Any, fits: Callable[[Any], bool]) -> str:
    """The name of a key or method that gives what `fits`, or else the usual name."""
    holders = [holder for holder in (observation, info) if isinstance(holder, Mapping)]
    if any(MASK in holder for holder in holders):
        return MASK
    for key in _KEYS:
        if any(key in holder and fits(holder[key]) for holder in holders):
            return key
    for name in _METHODS:
        if (method := _method(env, name)) and (mask := method()) is not None:
            if fits(mask):
                return f"{name}()"
            notify(f"The environment's {name} does not fit its actions, so it is not used.")
    return MASK


def with_mask_in_info(env: Any, name: str | None) -> Any:
    """`name` is a key of the info or, with brackets or not, a method. None hides any mask."""
    return (_VectorMask if isinstance(env, VectorEnv) else _Mask)(env, name)


def _method(env: Any, name: str) -> Callable[[], Any] | None:
    """It may also be an attribute that holds the mask, or belong to each copy in a vector."""
    if isinstance(env, VectorEnv) and not hasattr(env.unwrapped, name):
        with contextlib.suppress(AttributeError, TypeError):
            if env.unwrapped.call("has_wrapper_attr", name)[0]:  # type: ignore[attr-defined]
                return lambda: list(env.unwrapped.call(name))  # type: ignore[attr-defined]
        return None
    while not hasattr(env, name):
        if (env := getattr(env, "env", None)) is None:
            return None
    if not callable(found := getattr(env, name)):
        return lambda: getattr(env, name)
    try:
        inspect.signature(found).bind()
    except TypeError:
        return None
    except ValueError:  # A compiled method may have no signature.
        pass
    return found


class _Renaming:
    env: Any

    def __init__(self, env: Any, name: str | None) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._name = name and name.removesuffix("()")
        self._give: Any = None
        self._mask: Any = None

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        if self._name and self._name not in (info or ()):
            self._give = self._give or _method(self.env, self._name)
        return observation, self._with_mask(info)

    def _with_mask(self, info: Any, has_ended: bool = False) -> Any:
        info = dict(info or {})
        if not self._name:
            info.pop(MASK, None)
        elif self._give:
            # Other libraries never ask at an episode's end, so the method may fail there.
            with contextlib.suppress(*[Exception] * has_ended):
                self._mask = self._give()
            info[MASK] = self._mask
        elif self._name in info:
            info[MASK] = info[self._name]
        return info


class _Mask(_Renaming, gymnasium.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        if len(result := self.env.step(action)) != 5:
            return result
        return *result[:4], self._with_mask(
            result[4], any(x is not False and np.any(x) for x in result[2:4])
        )


class _VectorMask(_Renaming, VectorWrapper):
    def step(self, actions: Any) -> Any:
        *results, info = self.env.step(actions)
        info = self._with_mask(info, any(map(np.any, results[2:])))
        if "final_obs" in info:  # Those copies are reset, so a method gives their next mask.
            info["final_info"] = self._with_mask(info.get("final_info"))
        return *results, info
