"""What makes a task the same task: a digest of its settings and of the user's code behind them.

A resume goes on with its saved replay only if the digest is unchanged.
"""

import ast
import functools
import hashlib
import inspect
import pickle
import sys
from collections.abc import Iterator, Mapping
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from qfleet.settings import references
from qfleet.settings.config import TASK_SETTINGS, Config
from qfleet.settings.stored import restored_keywords

_NAMING_CODE = ("env", "wrappers", "opponent")
_REGISTERS = ("envpool", "jumanji", "pgx", "ale_py")  # Their ids carry a version.
_OF_LIBRARIES = {"site-packages", "dist-packages"}


def task_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those on which transitions depend."""
    task = {name: settings[name] for name in TASK_SETTINGS}
    if settings["seat"] is None:  # In self-play the opponent only evaluates.
        del task["opponent"]
    # An id then stands for gymnax's version of the environment.
    return task | {"is_compiled": settings["launch"] == "compiled"}


def run_id_of(run: str, config: Config) -> str:
    """Names a run and its task. Replay carries it, on disk and on a node, to show whose it is."""
    return f"{run}-{_digest(config)}"


def run_of(run_id: str) -> str:
    return run_id.partition("-")[0]


def resumed_id(stored_id: str, config: Config, has_new_settings: bool) -> str:
    """An id that was stored with no digest can only go by the settings."""
    if stored_id == run_of(stored_id) and not has_new_settings:
        return stored_id
    return run_id_of(run_of(stored_id), config)


def _digest(config: Config) -> str:
    task = task_settings(config.flat()) | {"env_kwargs": restored_keywords(config.env_kwargs)}
    for name in _NAMING_CODE:
        given = task.get(name)
        task[name] = [_as_code(x) for x in (given if isinstance(given, tuple) else [given])]
    return hashlib.sha256(repr(list(_facts(task, {}))).encode()).hexdigest()[:16]


def _as_code(value: Any) -> Any:
    """A name with its module, so that `module:callable` and the callable itself are the same."""
    name = references.name_of(value) if callable(value) else value
    if not isinstance(name, str):
        return value
    module, colon, _ = name.partition(":")
    return name, sys.modules.get(module) if colon and module not in _REGISTERS else None


def _facts(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Plain values that change if the value does, and that are the same in every process."""
    if value is None or isinstance(value, bool | int | float | str | bytes):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _facts(item, seen)
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif id(value) not in seen:
        seen[id(value)] = value
        yield from _facts(_parts(value), seen)


def _parts(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, ModuleType):
        return _of_module(value)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if hasattr(value, "__array__") and not inspect.isclass(value):
        return pickle.dumps(value.__array__().tolist())
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        text = repr(value)  # As of a date, a path or a dataclass.
        return type(value), None if " at 0x" in text else text
    if references.name_of(value):
        return _as_code(value)
    # A lambda, or what a script or a notebook defines, has no module that is all about it.
    if inspect.isclass(value):
        members = {name: x for name, x in vars(value).items() if inspect.isfunction(x)}
        return members, value.__bases__
    used = inspect.getclosurevars(value)
    return value.__code__, value.__defaults__, dict(used.nonlocals), dict(used.globals)


def _of_module(module: ModuleType) -> Any:
    """A user's source, less comments and layout, with its imports. Or else a library's version."""
    if not _is_users(module):
        package = sys.modules.get(module.__name__.partition(".")[0])
        return str(vars(package or module).get("__version__"))
    tree = ast.parse(Path(str(module.__file__)).read_bytes())
    names: set[str] = set()
    for node in tree.body:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.__package__)
            names |= {source, *(f"{source}.{alias.name}" for alias in node.names)}
    imported = [sys.modules[name] for name in sorted(names) if name in sys.modules]
    return ast.unparse(tree), list(filter(_is_users, imported))


def _is_users(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    if package in ("qfleet", "__main__") or package in sys.stdlib_module_names:
        return False
    path = Path(getattr(module, "__file__", None) or "")
    return path.suffix == ".py" and path.is_file() and not _OF_LIBRARIES & set(path.parts)
