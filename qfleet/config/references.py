"""References to the user's code, which settings write as `module:callable`.

The first half imports what a reference names. The second finds its definition by reading source,
for callers that must know what it is before any of it runs.
"""

import ast
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from qfleet.errors import InputError, unknown_name

# Stands for an object that was passed in Python and that a file cannot hold or name.
GIVEN_IN_PYTHON = "<given in Python>"


def import_module(name: str) -> ModuleType:
    """Imports from the working directory too. A fault inside the module keeps its traceback."""
    importlib.invalidate_caches()
    missing = InputError(
        f"No module named {name!r} is installed or in the working directory. "
        "Give a module's name, as in my_package.my_env:make, not a path."
    )
    if not all(name.split(".")):
        raise missing
    # Only if need be: from then on, any library's optional import may find a file there.
    if os.getcwd() not in sys.path and not _is_installed(name.partition(".")[0]):
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise


def _is_installed(package: str) -> bool:
    """Whether a package can be imported as things stand. A bare folder does not count."""
    if package in sys.modules:
        return True
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def resolve(reference: Any, setting: str) -> Callable[..., Any]:
    """The callable that a setting holds or names."""
    if callable(reference):
        return reference
    module_name, colon, attribute = reference.partition(":")
    if not colon:
        raise InputError(
            f"{setting} is {reference!r}. Give it as module:callable, or in Python as the "
            "callable itself."
        )
    module = import_module(module_name)
    try:
        found = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        public = (name for name in dir(module) if not name.startswith("_"))
        raise unknown_name(f"name in {module_name}:", attribute, public) from None
    if not callable(found):
        raise InputError(f"{setting} names {reference}, which is not a class or function.")
    return found


def name_of(function: Callable[..., Any]) -> str | None:
    """The `module:callable` by which another process would find this very object, if any."""
    module, name = (getattr(function, key, "") for key in ("__module__", "__qualname__"))
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is function:
        return f"{module}:{name}"
    return None


_ENVIRONMENT_BASES = {
    ("dm_env", "Environment"),
    ("gymnasium", "Env"),
    ("gymnasium", "VectorEnv"),
    ("gymnax", "Environment"),
    ("jumanji", "Environment"),
    ("pettingzoo", "AECEnv"),
    ("pettingzoo", "ParallelEnv"),
    ("pgx", "Env"),
}

_Trail = tuple[tuple[str, str], ...]  # The modules and names that led here. Imports may loop.


class Definition(NamedTuple):
    """The statement that defines a name, and the module that holds it."""

    module: str
    statement: ast.stmt  # A class, a function or an assignment.


def find_module(name: str) -> ModuleSpec | None:
    """Finds a module among those installed, or else in the working directory."""
    top, *inner = name.split(".")
    try:
        spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, [os.getcwd()])
    except ValueError:  # `__main__`, or no name at all.
        return None
    for part in inner:  # `find_spec` would import each package on the way.
        if spec is not None:
            spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    return spec


def file_of(module: str) -> Path | None:
    spec = find_module(module)
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def find_definition(module: str, dotted: str, trail: _Trail = ()) -> Definition | None:
    """Where a name is defined, through imports and aliases. None if the source does not tell."""
    name, _, rest = dotted.partition(".")
    if not name:
        return None
    statements = [] if (module, name) in trail else list(_at_top_level(_parsed(module)))
    trail = (*trail, (module, name))
    for statement in statements:
        if imported := _imported_as(name, statement, module):
            source, original = imported
            return find_definition(source, _joined(original, rest), trail)
        if name in _names_defined_by(statement):
            if alias := _dotted(getattr(statement, "value", None)):
                return find_definition(module, _joined(alias, rest), trail)
            member = _member(statement, rest)
            return Definition(module, member) if member else None
    for statement in statements:
        if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
            source = _source_of(statement, module)
            if found := find_definition(source, dotted, trail):
                return found
    return find_definition(f"{module}.{name}", rest, trail) if rest else None


def is_environment_class(definition: Definition | None, trail: _Trail = ()) -> bool:
    if definition is None or not isinstance(definition.statement, ast.ClassDef):
        return False
    module, name = definition.module, definition.statement.name
    if (module.partition(".")[0], name) in _ENVIRONMENT_BASES:
        return True
    if (module, name) in trail:
        return False
    return any(
        is_environment_class(find_definition(module, _dotted(base)), (*trail, (module, name)))
        for base in definition.statement.bases
    )


def _parsed(module: str) -> ast.Module:
    """A module's syntax tree, which is empty if the module is missing, compiled or broken."""
    file = file_of(module)
    try:
        return ast.parse(file.read_bytes() if file and file.suffix == ".py" else "")
    except (OSError, SyntaxError, ValueError):
        return ast.parse("")


def _at_top_level(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _at_top_level(child)
        elif isinstance(child, ast.stmt):
            yield child


def _imported_as(name: str, statement: ast.stmt, module: str) -> tuple[str, str] | None:
    """The module, and any name within it, that an import statement binds to `name`."""
    if isinstance(statement, ast.ImportFrom):
        for alias in statement.names:
            if name == (alias.asname or alias.name):
                return _source_of(statement, module), alias.name
    if isinstance(statement, ast.Import):
        for alias in statement.names:
            if name == (alias.asname or alias.name.partition(".")[0]):
                return (alias.name if alias.asname else name), ""
    return None


def _source_of(statement: ast.ImportFrom, module: str) -> str:
    if not statement.level:
        return statement.module or ""
    parts, file = module.split("."), file_of(module)
    if file and file.stem == "__init__":
        parts.append(file.stem)
    return _joined(*parts[: -statement.level], statement.module or "")


def _names_defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return [statement.name]
    if isinstance(statement, ast.Assign):
        return [_dotted(target) for target in statement.targets]
    if isinstance(statement, ast.AnnAssign):
        return [_dotted(statement.target)]
    return []


def _member(statement: ast.stmt, dotted: str) -> ast.stmt | None:
    """The method or inner class of that name. Any other attribute might lead to any object."""
    if not dotted:
        return statement
    name, _, rest = dotted.partition(".")
    if isinstance(statement, ast.ClassDef):
        for inner in statement.body:
            if isinstance(inner, ast.ClassDef | ast.FunctionDef) and inner.name == name:
                return _member(inner, rest)
    return None


def _dotted(expression: ast.expr | None) -> str:
    """`a.b` for `a.b` or `a.b[T]`, and nothing for any other expression."""
    if isinstance(expression, ast.Subscript):
        return _dotted(expression.value)
    if isinstance(expression, ast.Attribute) and (owner := _dotted(expression.value)):
        return f"{owner}.{expression.attr}"
    return expression.id if isinstance(expression, ast.Name) else ""


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))
