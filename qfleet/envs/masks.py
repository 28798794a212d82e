"""Finds an environment's action mask, wherever another library would look for it.

A wrapper then puts it in the info under one name. `actions.read_masks` reads what it holds.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.introspection import Call, layers_of, watching
from qfleet.errors import InputError, display_value

VAGUE_KEY = "mask"  # Tianshou's, but it may as well be about something else.
# Of PettingZoo and RLlib, sb3-contrib, EnvPool and pgx, OpenSpiel, and RLlib's parametric actions.
_KEYS = (
    MASK,
    "action_masks",
    "legal_action_mask",
    "legal_actions_mask",
    "valid_avail_actions_mask",
    VAGUE_KEY,
)
_METHODS = ("action_masks", MASK, "legal_action_mask")
# Keys that hold the numbers of actions as often as a mask. [0, 1] could be either.
LIST_KEYS = (
    "legal_actions",
    "legal_moves",
    "valid_actions",
    "allowed_actions",
    "available_actions",
)
_SAMPLED_ACTIONS = 100


def mask_keys(setting: str | None) -> tuple[str, ...]:
    """The keys that may hold a mask, the likeliest first, given the setting `action_mask`."""
    if setting is None:
        return (MASK,)
    if setting == "auto":
        return _KEYS
    return (setting, *(key for key in _KEYS if key not in (setting, VAGUE_KEY)))


def mask_method(env: Any, setting: str | None) -> Callable[[], Any] | None:
    """The method that gives masks, if there is one."""
    if setting is None:
        return None
    names = _METHODS if setting == "auto" else (setting.removesuffix("()"), *_METHODS)
    for name in names:
        if method := _method(env, name):
            return method
    return None


def find_mask(env: Any, observation: Any, info: Any, check: Callable[[Any], Any]) -> str:
    """The name of the key or method that gives masks, or else the usual name.

    `check` raises for what is no mask of the environment's actions.
    """
    holders = [holder for holder in (observation, info) if isinstance(holder, Mapping)]
    if any(MASK in holder for holder in holders):
        return MASK
    found = [(key, holder[key]) for key in _KEYS for holder in holders if key in holder]
    for name in _METHODS:
        if method := _method(env, name):
            found.append((f"{name}()", method()))
    refusals = []
    for name, mask in found:
        if mask is None or (name == VAGUE_KEY and not _has_flags(mask)):
            continue
        try:
            check(mask)
            return name
        except (InputError, SpecError, TypeError, ValueError) as error:
            if name != VAGUE_KEY:
                refusals.append(f"The environment's {name} does not fit its actions: {error}")
    if refusals:
        raise InputError(f"{refusals[0]} If it is no mask of them, set action_mask=none.")
    for key in LIST_KEYS:
        if any(_is_collection(holder.get(key)) for holder in holders):
            raise InputError(
                f"The environment gives {key}, which no agent would obey. If it holds 1 for each "
                f"allowed action and 0 for each other, set action_mask={key}. If it lists actions, "
                f"give such a mask too, as info[{MASK!r}]. To allow them all, set action_mask=none."
            )
    return MASK


def refuse_reordered_actions(env: Any, name: str) -> None:
    """Refuses a wrapper that reorders the actions, and passes on the named mask unchanged."""
    layers = [layer for layer in layers_of(env) if isinstance(layer, gymnasium.Env)]
    for layer in layers:
        if not isinstance(layer, gymnasium.ActionWrapper):
            continue
        if _reorders(layer) and _passes_on(layers[-1], layer.env, name.removesuffix("()")):
            raise InputError(
                f"{type(layer).__name__} reorders the actions, but not the mask beneath it "
                f"({name}), so forbidden actions would be taken. Have the wrapper reorder the mask "
                "too, or take the wrapper out. If it is no mask of them, set action_mask=none."
            )


def with_mask_in_info(env: Any, name: str | None) -> Any:
    """Wraps an environment or a vector, so that its info has the mask under the usual name.

    `name` is a key of the info or, with brackets or not, a method. None hides any mask.
    """
    return _VectorMask(env, name) if isinstance(env, VectorEnv) else _Mask(env, name)


def _reorders(wrapper: Any) -> bool:
    """Whether it swaps actions one for one, unlike one that slips or replaces forbidden ones."""
    if wrapper.action_space != wrapper.env.action_space:
        return False
    space = copy.deepcopy(wrapper.action_space)
    space.seed(0)
    actions = [space.sample() for _ in range(_SAMPLED_ACTIONS)] * 2

    def key(action: Any) -> bytes:
        return np.asarray(gymnasium.spaces.flatten(space, action)).tobytes()

    try:
        pairs = {(key(action), key(wrapper.action(copy.deepcopy(action)))) for action in actions}
    except Exception:  # It may reject an action that is forbidden now.
        return False
    given, taken = zip(*pairs, strict=True)
    return given != taken and len(set(given)) == len(set(taken)) == len(pairs)


def _passes_on(outer: Any, inner: Any, name: str) -> bool:
    """Whether the mask that `outer` gives is the very one that `inner` does."""
    beneath: list[Any] = []

    def masks_in(result: Any) -> list[Any]:
        return [x[name] for x in result if isinstance(x, Mapping) and name in x]

    def note(call: Call) -> None:
        beneath.extend(masks_in(call.result))

    with watching(inner, ("reset",), note):
        above = masks_in(outer.reset(seed=0))
    if above:
        return any(above[0] is mask for mask in beneath)
    givers = [layer for layer in layers_of(outer) if hasattr(layer, name)]
    return bool(givers) and givers[-1] in layers_of(inner)


def _is_collection(value: Any) -> bool:
    is_single = isinstance(value, str) or getattr(value, "ndim", None) == 0
    return isinstance(value, Collection) and not is_single


def _has_flags(mask: Any) -> bool:
    if not isinstance(mask, np.ndarray) or mask.dtype.kind not in "iuf":
        return True
    return bool(((mask <= 0) | (mask == 1)).all())


def _method(env: Any, name: str) -> Callable[[], Any] | None:
    """A function that gives the mask: from a method, an attribute, or each copy in a vector."""
    if not hasattr(getattr(env, "unwrapped", env), name) and _copies_have(env, name):
        return _MasksOfCopies(env.unwrapped, name)
    while not hasattr(env, name):
        env = getattr(env, "env", None)
        if env is None:
            return None
    found = getattr(env, name)
    if not callable(found):
        return lambda: getattr(env, name)
    try:
        inspect.signature(found).bind()
    except TypeError:
        return None
    except ValueError:  # A compiled method may have no signature.
        pass
    return found


def _copies_have(env: Any, name: str) -> bool:
    if not isinstance(env, VectorEnv):
        return False
    vector = env.unwrapped
    is_gymnasiums = isinstance(vector, SyncVectorEnv | AsyncVectorEnv)
    return is_gymnasiums and vector.call("has_wrapper_attr", name)[0]  # type: ignore[attr-defined]


class _MasksOfCopies:
    """Asks each copy in one of Gymnasium's vectors, so that one's failure costs no other its mask.

    Other libraries never ask in an episode's last state, so a method may fail there.
    """

    def __init__(self, vector: Any, name: str) -> None:
        self._vector, self._name = vector, name

    def __call__(self) -> list[Any]:
        return list(self._vector.call(self._name))

    def after_ends(self, before: Any, terminated: np.ndarray, ended: np.ndarray) -> list[Any]:
        """The masks after a step that ended episodes. A copy that gives none keeps its last."""
        masks = list(before)
        if isinstance(self._vector, AsyncVectorEnv):  # A failure would end the copy's process.
            for index in np.flatnonzero(~terminated).tolist():
                masks[index] = self._ask_process(index)
            return masks
        for index, env in enumerate(self._vector.envs):
            try:
                found = env.get_wrapper_attr(self._name)
                masks[index] = found() if callable(found) else found
            except Exception:
                if not ended[index]:
                    raise
        return masks

    def _ask_process(self, index: int) -> Any:
        """Asks one copy, in the way of the vector's `call`, which can only ask them all."""
        pipe = self._vector.parent_pipes[index]
        pipe.send(("_call", (self._name, (), {})))
        mask, has_succeeded = pipe.recv()
        self._vector._raise_if_errors(
            [has_succeeded or other != index for other in range(self._vector.num_envs)]
        )
        return mask


class _Renaming:
    """What the wrappers for one environment and for a vector have in common."""

    env: Any

    def __init__(self, env: Any, name: str | None) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._name = name and name.removesuffix("()")
        self._ask_mask: Any = None
        self._mask: Any = None  # The last that it gave.

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        if self._name and self._name not in (info or ()):
            self._ask_mask = self._ask_mask or _method(self.env, self._name)
        if self._ask_mask:
            self._mask = self._ask_mask()
        return observation, self._with_mask(info)

    def _with_mask(self, info: Any) -> Any:
        info = dict(info or {})
        if not self._name:
            info.pop(MASK, None)
        elif self._ask_mask:
            info[MASK] = self._mask
        elif self._name in info:
            info[MASK] = info[self._name]
        return info


class _Mask(_Renaming, gymnasium.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if len(result) != 5:
            return result  # The batch refuses it, with a message.
        if self._ask_mask:
            try:
                self._mask = self._ask_mask()
            except Exception:  # Other libraries never ask at an episode's end.
                if not any(map(np.any, result[2:4])):
                    raise
        return *result[:4], self._with_mask(result[4])


class _VectorMask(_Renaming, VectorWrapper):
    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        are_reset = "final_obs" in (info or ())  # Then a method gives their next mask.
        if self._ask_mask:
            ended = np.logical_or(terminated, truncated).ravel()
            if are_reset or not ended.any():
                self._mask = self._ask_mask()
            else:
                self._mask = self._after_ends(np.asarray(terminated, bool).ravel(), ended)
        info = self._with_mask(info)
        if are_reset:
            info["final_info"] = self._with_mask(info.get("final_info"))
        return observations, rewards, terminated, truncated, info

    def _after_ends(self, terminated: np.ndarray, ended: np.ndarray) -> Any:
        if isinstance(self._ask_mask, _MasksOfCopies):
            return self._ask_mask.after_ends(self._mask, terminated, ended)
        try:
            return self._ask_mask()
        except Exception as error:
            if ended.all():
                return self._mask
            if self._name and _copies_have(self.env, self._name):
                copies = _MasksOfCopies(self.env.unwrapped, self._name)
                return copies.after_ends(self._mask, terminated, ended)
            raise InputError(
                f"The vector's {self._name} raised {display_value(error)} when some of its "
                "copies had ended, which leaves the others without a mask. Have it give any mask "
                "for a copy that has ended, or name one environment as env, and not a vector."
            ) from error
