"""A flag for each setting, made from its declaration."""

import argparse
import typing
from collections.abc import Iterable
from typing import Any, Literal

from qfleet.agents.registry import OF_AGENTS, SETTINGS
from qfleet.config.declare import declarations, describe
from qfleet.config.files import parse_value
from qfleet.config.presets.untuned import UNTUNED
from qfleet.config.settings import Config

GROUPS = {str(group.__doc__): declarations(group) for group in reversed(Config.__bases__)}
GROUPS["For some agents only"] = OF_AGENTS


def add_all_settings(parser: argparse.ArgumentParser) -> None:
    for title, names in GROUPS.items():
        add_settings(parser.add_argument_group(title), names)


def add_settings(parser: Any, names: Iterable[str]) -> None:
    """Values stay text here. They are checked in one place, like those of Python and TOML."""
    for name in names:
        declared, flag = SETTINGS[name], name.replace("_", "-")
        kind = typing.get_origin(declared.kinds[0]) or declared.kinds[0]
        options: dict[str, Any] = {"metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
        if kind is Literal:
            options = {"metavar": "|".join(typing.get_args(declared.kinds[0]))}
        elif kind is tuple:
            options = {"metavar": "N" if declared.at_least is not None else "NAME", "nargs": "*"}
        elif kind is dict:
            options = {"metavar": "KEY=VALUE", "nargs": "+", "action": _Keywords}
        elif kind is bool:
            options = {
                "metavar": describe(declared).replace(" or ", "|"),
                "nargs": "?",
                "const": True,
            }
            parser.add_argument(
                f"--no-{flag}",
                dest=name,
                action="store_false",
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )
        text = f"{declared.help} [{default_text(name)}]".replace("%", "%%")
        parser.add_argument(f"--{flag}", default=argparse.SUPPRESS, help=text, **options)


def add_undeclared(parser: argparse.ArgumentParser, flag: str) -> None:
    """A flag that only a user's agent can know, which checks its value when it is imported."""
    if flag.startswith("--no-"):
        parser.add_argument(flag, dest=flag[5:].replace("-", "_"), action="store_false")
    else:
        parser.add_argument(flag, nargs="*", action=_Words)


def default_text(name: str) -> str:
    """What a run with no preset gets."""
    if name in ("epsilon_decay_steps", "importance_sampling_anneal_steps"):
        return "by the budget"
    default = (
        None if name in ("env_kwargs", "columns") else UNTUNED.get(name, SETTINGS[name].default)
    )
    if isinstance(default, tuple):
        return " ".join(map(str, default)) or "empty"
    return str(default).lower()


class _Words(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values or True)


class _Keywords(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        keywords = getattr(namespace, self.dest, {})
        for number, pair in enumerate(values, start=1):
            key, equals, text = pair.partition("=")
            if not (key.isidentifier() and equals):  # The word is not shown: it may hold a token.
                parser.error(
                    f"{flag} takes key=value pairs, with keys as in Python, and its word {number} "
                    "is none. Quote a value that has spaces"
                )
            keywords[key] = parse_value(text)
        setattr(namespace, self.dest, keywords)
