"""Finds where `module:name` is defined by reading source, since an import would run it."""

import ast
import importlib.util
import os
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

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
    module: str
    statement: ast.stmt  # A class, a function or an assignment.


def find_module(name: str) -> ModuleSpec | None:
    """Among what is installed, or else in the working directory."""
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
    """Follows imports and aliases. None if the source does not tell."""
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
    """Empty for a module that is missing, compiled or broken."""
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
    """A method or an inner class. Any other attribute might lead to any object."""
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
