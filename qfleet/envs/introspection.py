"""Looks inside a user's environment: at its wrappers, the objects that it holds and its modules."""

import collections
import contextlib
import enum
import functools
import gc
import itertools
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorWrapper

_MOST_OBJECTS = 50_000
_LONGEST = 1000  # A longer container holds data, and only its beginning is looked at.
_HOLD_NOTHING = (str, bytes, int, float, type(None), np.generic, types.CodeType, types.ModuleType)
_FRAMEWORKS = ("builtins", "abc", "typing", "collections", "logging", "numpy", "gymnasium")
_PLAIN = (str, bytes, int, float, type(None), np.generic, PurePath, enum.Enum)
_MOST_PARTS = 100  # Of a container in a module's variable.


class Call(NamedTuple):
    """One call of a layer's method, as `watching` saw it."""

    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


def is_wrapper(layer: Any) -> bool:
    return isinstance(layer, gymnasium.Wrapper | VectorWrapper)


def layers_of(env: Any) -> list[Any]:
    """The simulator, then each wrapper around it. A `SyncVectorEnv`'s first copy stands for all."""
    if isinstance(env, SyncVectorEnv):
        return [*layers_of(env.envs[0]), env]
    return [*layers_of(env.env), env] if is_wrapper(env) else [env]


@contextlib.contextmanager
def watching(layer: Any, methods: Sequence[str], note: Callable[[Call], Any]) -> Iterator[None]:
    """Tells `note` of each call of those methods, before the layer above has its result."""

    def watched(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)  # Gymnasium checks the signature of `reset`.
        def call(*arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            note(Call(name, arguments, keywords, result))
            return result

        return call

    with contextlib.ExitStack() as stack:
        for name in methods:
            method = getattr(layer, name)
            setattr(layer, name, watched(name, method))
            stack.callback(setattr, layer, name, method)
        yield


def members(root: Any) -> Iterator[Any]:
    """`root` and what it refers to, nearest first, in an order that is the same in every copy.

    That includes what its classes hold, and the variables of a module that their methods name.
    """
    waiting, seen = collections.deque([root]), {id(root): root}
    while waiting:
        holder = waiting.popleft()
        yield holder
        if len(seen) >= _MOST_OBJECTS:
            continue
        for member in _held_by(holder)[:_LONGEST]:
            if id(member) not in seen and not issubclass(type(member), _HOLD_NOTHING):
                seen[id(member)] = member
                waiting.append(member)


def attributes_of(holder: Any) -> Mapping[str, Any]:
    """An object's own attributes, found without running any of its code."""
    try:
        return object.__getattribute__(holder, "__dict__")
    except (AttributeError, TypeError):
        return {}


def module_variables() -> dict[str, int]:
    """A checksum of each variable in the user's own modules and their classes, by dotted name.

    Equal values have the same checksum in any process. The main script is left out, since what it
    holds is sent along with the functions that name it.
    """
    variables = {}
    for module_name, module in list(sys.modules.items()):
        if not _is_users_module(module_name, module):
            continue
        for name, value in list(attributes_of(module).items()):
            variables[module_name, name] = value
            if issubclass(type(value), type) and value.__module__ == module_name:
                for attribute, member in vars(value).items():
                    variables[f"{module_name}.{name}", attribute] = member
    return {
        f"{holder}.{name}": zlib.crc32(repr(_outline(value, depth=2)).encode())
        for (holder, name), value in variables.items()
        if not name.startswith("__")
    }


def _is_users_module(name: str, module: Any) -> bool:
    file = attributes_of(module).get("__file__")
    if not isinstance(file, str) or name.partition(".")[0] in ("__main__", "__mp_main__", "qfleet"):
        return False
    is_installed = "site-packages" in file or "dist-packages" in file
    return not (is_installed or name.partition(".")[0] in sys.stdlib_module_names)


def _outline(value: Any, depth: int) -> Any:
    """The plain values in `value`, with a name in place of all that could differ by process."""
    kind = type(value)
    if issubclass(kind, _PLAIN):
        return value
    if kind is types.FunctionType or issubclass(kind, type):
        return value.__qualname__
    if kind is np.ndarray and value.dtype != object:
        return value.shape, value.flat[:_LONGEST].tobytes()
    if kind in (list, tuple):
        parts = value
    elif kind is dict:
        parts = value.values()
    elif _package(kind) not in _FRAMEWORKS:
        parts = attributes_of(value).values()
    else:
        parts = ()
    first_parts = itertools.islice(parts, _MOST_PARTS if depth else 0)
    return kind.__name__, [_outline(part, depth - 1) for part in first_parts]


def _held_by(holder: Any) -> list[Any]:
    kind = type(holder)  # `isinstance` would ask a proxy, which may be that of another process.
    if issubclass(kind, type):
        own = [x for x in holder.__mro__ if _package(x) not in _FRAMEWORKS]
        return [member for each in own for member in vars(each).values()]
    if kind is types.FunctionType:
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__, *_named_by(holder)]
    if kind is dict:
        is_module = "__builtins__" in holder
        return [] if is_module else list(holder.values())
    if kind is list or kind is tuple:
        return list(holder)
    if kind is np.ndarray:
        return list(holder.flat) if holder.dtype == object else []
    if _package(kind) == "logging":  # Loggers lead to all that is in the process.
        return []
    # Python keeps attributes apart until their dict is asked for, which would alter the order.
    return [*attributes_of(holder).values(), *gc.get_referents(holder)]


def _named_by(function: types.FunctionType) -> list[Any]:
    """The global variables that a function uses, less other packages' functions and classes."""
    variables, package = function.__globals__, _package(function)
    named = [variables[name] for name in _names_in(function.__code__) if name in variables]
    is_code = (type, types.FunctionType)
    return [x for x in named if not issubclass(type(x), is_code) or _package(x) == package]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _package(definition: Any) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]
