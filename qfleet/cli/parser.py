"""The commands and their arguments."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import qfleet
from qfleet.cli import commands
from qfleet.cli.flags import add_all_settings, add_settings
from qfleet.errors import InputError, unknown_name
from qfleet.settings.presets import PRESETS

Command = Callable[..., None]


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a setting is added.
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Before 3.14, -1e3 was a flag.

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> tuple[Command, dict[str, Any]]:
    parser, by_name = _build()
    if not argv or argv[0].startswith("-"):
        parser.parse_args(argv or ["--help"])
    if argv[0] not in by_name:
        raise unknown_name("command", argv[0], by_name)
    subparser = by_name[argv[0]]
    flags = subparser._option_string_actions
    for word in argv[1:]:
        if word.startswith("--") and word != "--" and (flag := word.partition("=")[0]) not in flags:
            raise unknown_name("setting", flag, flags, f"See `{subparser.prog} --help`.")
    arguments = vars(subparser.parse_args(argv[1:]))
    return arguments.pop("command"), arguments


def _build() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="qfleet", description=(qfleet.__doc__ or "").partition("\n")[0])
    parser.add_argument("--version", action="version", version=f"qfleet {qfleet.__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(name: str, command: Command, usage: str | None = None) -> _Parser:
        text = command.__doc__
        subparser = subparsers.add_parser(
            name, help=text, description=text, prog=f"qfleet {name}", usage=usage
        )
        subparser.set_defaults(command=command)
        return subparser

    train = add("train", commands.train, "%(prog)s [PRESET | FILE.toml] [--setting value ...]")
    train.add_argument("preset", nargs="?", help=f"{', '.join(PRESETS)}, or a config file.")
    train.add_argument("--seeds", nargs="+", metavar="N", help="One run for each, in turn.")
    add_all_settings(train)

    resume = add("resume", commands.resume, "%(prog)s RUN_DIR [--steps N] [--setting value ...]")
    resume.add_argument("directory", metavar="RUN_DIR")
    add_all_settings(resume)

    evaluate = add("eval", commands.evaluate)
    evaluate.add_argument("directory", metavar="RUN_DIR")
    evaluate.add_argument("--episodes", metavar="N", help="By default, the run's eval_episodes.")
    evaluate.add_argument("--json", action="store_true", help="Prints mean_return and returns.")
    evaluate.add_argument("--last", action="store_true", help="The last policy, not the best.")
    evaluate.add_argument("--video", metavar="FILE", help="Films an episode: .gif or .mp4.")
    overrides = evaluate.add_argument_group("In place of the run's own settings")
    add_settings(overrides, ["seed", "env", "env_kwargs", "torso", "eval_max_steps"])

    plot = add("plot", commands.plot)
    plot.add_argument("directories", nargs="+", metavar="RUN_DIR", help="Or a folder of runs.")
    plot.add_argument("--x", choices=["steps", "time"], default="steps")
    plot.add_argument("--metric", default="episode_return", help="A name in metrics.jsonl.")
    plot.add_argument("--output", metavar="FILE", help="By default, curve.png in the first folder.")

    export = add("export", commands.export)
    export.add_argument("directory", metavar="RUN_DIR")
    export.add_argument("--output", metavar="FILE", help="By default, policy.onnx in the run.")
    export.add_argument("--last", action="store_true", help="The last policy, not the best.")
    add_settings(export, ["torso"])

    add("list", commands.list_names)
    add("doctor", commands.doctor)
    return parser, dict(subparsers.choices)
