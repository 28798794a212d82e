"""The layers of a wrapped environment, and what passes between them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorWrapper


class Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


def is_wrapper(layer: Any) -> bool:
    return isinstance(layer, gymnasium.Wrapper | VectorWrapper)


def layers_of(env: Any) -> list[Any]:
    """From the simulator outwards. In a `SyncVectorEnv`, the first copy stands for all."""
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
