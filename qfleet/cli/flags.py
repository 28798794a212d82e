"""A flag for each setting, made from its declaration."""

import argparse
import typing
from collections.abc import Iterable
from typing import Any, Literal

from qfleet.agents.registry import OF_AGENTS, SETTINGS, tagged
from qfleet.config.config_file import parse_value
from qfleet.config.declare import AUTO, Declaration, choices, declarations, describe
from qfleet.config.settings import Config

COMMON = {name: SETTINGS[name] for name in tagged("common")}
BY_TITLE = {
    str(group.__doc__).partition("\n")[0]: declarations(group)
    for group in reversed(Config.__bases__)
}
# The settings by the titles of their groups, with the common ones taken out and put first.
GROUPS: dict[str, dict[str, Declaration]] = {
    "Common settings": COMMON,
    **{
        title: {name: x for name, x in group.items() if not x.common}
        for title, group in BY_TITLE.items()
    },
    "For some agents only": OF_AGENTS,
}


def add_all_settings(parser: argparse.ArgumentParser) -> list[str]:
    """Adds a flag for every setting, and gives the flags. Only `--help-all` shows the uncommon."""
    flags, hidden = ["--help-all"], {}
    for title, names in GROUPS.items():
        group = parser.add_argument_group(title)
        for name in names:
            actions = _add_setting(group, name)
            flags += [flag for action in actions for flag in action.option_strings]
            if name not in COMMON:
                hidden[actions[0]] = actions[0].help
                actions[0].help = argparse.SUPPRESS
    parser.add_argument(
        "--help-all",
        action=_HelpAll,
        nargs=0,
        const=hidden,
        default=argparse.SUPPRESS,
        help=f"show the other {len(hidden)} settings too, and exit",
    )
    return flags


def add_settings(parser: Any, names: Iterable[str]) -> list[str]:
    """Adds flags for these settings to a parser or one of its groups, and gives the flags."""
    actions = [action for name in names for action in _add_setting(parser, name)]
    return [flag for action in actions for flag in action.option_strings]


def add_undeclared(parser: argparse.ArgumentParser, flag: str) -> None:
    """Adds a flag that only a user's agent can know, which checks its value when it is imported."""
    if flag.startswith("--no-"):
        parser.add_argument(flag, dest=flag[5:].replace("-", "_"), action="store_false")
    else:
        parser.add_argument(flag, nargs="*", action=_Words)


def default_text(name: str) -> str:
    """A setting's declared default, in words."""
    declared = SETTINGS[name]
    if declared.auto:
        return f"{AUTO}: {declared.auto}"
    if isinstance(declared.default, tuple | dict):
        return " ".join(map(str, declared.default)) or "empty"
    return str(declared.default).lower()


def _add_setting(parser: Any, name: str) -> list[argparse.Action]:
    """Adds a setting's flag and, for a switch, its `--no-` form.

    Values stay text here. They are checked in one place, like those of Python and TOML.
    """
    declared, flag = SETTINGS[name], name.replace("_", "-")
    kind = typing.get_origin(declared.kinds[0]) or declared.kinds[0]
    options: dict[str, Any] = {"metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
    if kind is Literal:
        options = {"metavar": "|".join(choices(declared))}
    elif kind is tuple:
        options = {"metavar": "N" if declared.at_least is not None else "NAME", "nargs": "*"}
    elif kind is dict:
        options = {"metavar": "KEY=VALUE", "nargs": "+", "action": _Keywords}
    elif kind is bool:
        options = {"metavar": describe(declared).replace(" or ", "|"), "nargs": "?", "const": True}
    text = f"{declared.help} [{default_text(name)}]".replace("%", "%%")
    actions = [parser.add_argument(f"--{flag}", default=argparse.SUPPRESS, help=text, **options)]
    if kind is bool:
        hidden = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        actions.append(
            parser.add_argument(f"--no-{flag}", dest=name, action="store_false", **hidden)
        )
    return actions


class _HelpAll(argparse.Action):
    """Prints the help with every setting. `const` holds the text of each hidden flag."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        for action, text in self.const.items():
            action.help = text
        parser.print_help()
        parser.exit()


class _Words(argparse.Action):
    """Stores one word as it is, several as a list, and none as true."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values or True)


class _Keywords(argparse.Action):
    """Gathers `key=value` words into a table."""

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
