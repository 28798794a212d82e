"""The commands and their arguments.

A flag's value stays text, and one that is not given is not passed on. So the public functions in
`qfleet/api.py` hold the only defaults and make the only checks, for the command and for Python.
"""

import argparse
import decimal
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import qfleet
from qfleet.api import COMPARE_SETTINGS, EVALUATE_SETTINGS, REPORT_SETTINGS
from qfleet.cli import commands, nodes
from qfleet.cli.flags import add_all_settings, add_settings, add_undeclared
from qfleet.cli.nodes import LEARNER_PORT, REPLAY_PORT
from qfleet.config.presets import PRESETS
from qfleet.errors import InputError, unknown_name

Command = Callable[..., None]
_NEGATIVE_NUMBER = re.compile(r"-(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_PRESET_HELP = f"{', '.join(PRESETS)}, or a config file."


class _Parser(argparse.ArgumentParser):
    """A parser that raises `InputError`, and knows its flags and the parsers of its commands."""

    def __init__(self, **options: Any) -> None:
        self.flags: list[str] = []  # All that it takes, whether or not its help lists them.
        # An abbreviation that works today would break when a setting is added.
        super().__init__(allow_abbrev=False, **options)
        self.commands: dict[str, _Parser] = {}
        self.takes_any_setting = False

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        self.flags += action.option_strings
        return action

    def add_option(self, flag: str, help: str, **options: Any) -> None:
        self.add_argument(flag, help=help, default=argparse.SUPPRESS, **options)

    def add_switch(self, flag: str, help: str) -> None:
        self.add_option(flag, help, action="store_true")

    def add_every_setting(self) -> None:
        self.flags += add_all_settings(self)
        self.takes_any_setting = True

    def add_some_settings(self, names: Sequence[str], title: str, about: str | None = None) -> None:
        self.flags += add_settings(self.add_argument_group(title, about), names)


def parse(argv: Sequence[str]) -> tuple[Command, dict[str, Any]]:
    """The function that a command line names, and its keywords."""
    top = build_parser()
    if not argv or argv[0].startswith("-"):
        top.parse_args(argv or ["--help"])
    parser, words = _descend(top, argv)
    words = [_without_exponent(word) for word in words]
    for word in words:
        flag = word.partition("=")[0]
        if not re.match(r"--.", flag) or flag in parser.flags:
            continue
        is_taken = flag in ("--command", "--directory", "--preset")  # By other arguments.
        if is_taken or not parser.takes_any_setting or not _may_name_users_agent(words):
            raise unknown_name("setting", flag, parser.flags, f"See `{parser.prog} --help`.")
        add_undeclared(parser, flag)
    arguments = vars(parser.parse_args(words))
    return arguments.pop("command"), arguments


def _descend(top: _Parser, argv: Sequence[str]) -> tuple[_Parser, Sequence[str]]:
    """The parser of the command, or of the node's role, and the words that are left for it."""
    name, *words = argv
    if name not in top.commands:
        raise unknown_name("command", name, top.commands)
    parser = top.commands[name]
    if not parser.commands or not words or words[0].startswith("-"):
        return parser, words
    if words[0] not in parser.commands:
        raise unknown_name("role", words[0], parser.commands)
    return parser.commands[words[0]], words[1:]


def _without_exponent(word: str) -> str:
    """Writes -1e3 as -1000. Before Python 3.14, argparse takes the first for a flag."""
    if _NEGATIVE_NUMBER.fullmatch(word):
        return format(decimal.Decimal(word), "f")
    return word


def _may_name_users_agent(words: Sequence[str]) -> bool:
    """Whether a flag, a config file or a run may name an agent that declares its own settings."""
    return bool(re.search(r"--agent[ =]\S+:", " ".join(words))) or any(map(os.path.exists, words))


def build_parser() -> _Parser:
    """The parser of `qfleet`, with those of its commands."""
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
    train.add_argument("preset", nargs="?", help=_PRESET_HELP)
    train.add_option(
        "--seeds", "One run for each: in turn, or all at once if compiled.", nargs="+", metavar="N"
    )
    train.add_switch("--resume", "Goes on if --run-dir holds the run, and otherwise starts it.")
    train.add_switch("--dry-run", "Prints the settings, with where each came from, and stops.")
    train.add_every_setting()

    resume = add("resume", commands.resume, "%(prog)s RUN_DIR [--steps N] [--setting value ...]")
    resume.add_argument("directory", metavar="RUN_DIR")
    resume.add_every_setting()

    evaluate = add("eval", commands.evaluate)
    evaluate.add_argument(
        "directory", metavar="RUN_DIR", help="Or a rule as module:callable, with --env."
    )
    evaluate.add_option("--episodes", "By default, the run's eval_episodes.", metavar="N")
    evaluate.add_switch("--json", "Prints every return too.")
    evaluate.add_switch("--last", "The last policy, not the best.")
    evaluate.add_option("--video", "Films an episode: .gif or .mp4.", metavar="FILE")
    evaluate.add_option(
        "--record", "Writes the episodes as demonstrations: .safetensors.", metavar="FILE"
    )
    evaluate.add_option(
        "--data",
        "A log from which to estimate the policy's return, with no environment.",
        metavar="FILE",
    )
    evaluate.add_some_settings(EVALUATE_SETTINGS, "In place of the run's own settings")

    compare = add("compare", commands.compare)
    compare.add_argument(
        "contenders",
        nargs="+",
        metavar="CONTENDER",
        help="A run directory, random, or a rule as module:callable.",
    )
    compare.add_option("--episodes", "[100]", metavar="N")
    compare.add_option(
        "--seed", "Of the first episode. The others count up from it. [10000]", metavar="N"
    )
    compare.add_switch("--json", "Prints every return too.")
    compare.add_option("--plot", "Draws the intervals: .png, .svg or .pdf.", metavar="FILE")
    compare.add_switch("--last", "Last policies, not the best.")
    compare.add_some_settings(COMPARE_SETTINGS, "In place of the runs' own settings")

    tune = add(
        "tune", commands.tune, "%(prog)s [PRESET | FILE.toml] [--trials N] [--setting value ...]"
    )
    tune.add_argument(
        "preset", nargs="?", help="As for train. A setting that you give is not searched."
    )
    tune.add_option("--trials", "[20]", metavar="N")
    tune.add_every_setting()

    plot = add("plot", commands.plot)
    plot.add_argument("directories", nargs="+", metavar="RUN_DIR", help="Or a folder of runs.")
    plot.add_option("--x", "[steps]", metavar="steps|time")
    plot.add_option("--metric", "A name in metrics.jsonl. [episode_return]", metavar="NAME")
    plot.add_option("--output", "By default, curve.png in the first folder.", metavar="FILE")

    report = add("report", commands.report)
    report.add_argument("directories", nargs="+", metavar="RUN_DIR", help="Or a folder of runs.")
    report.add_option("--output", "By default, report.html in the first folder.", metavar="FILE")
    report.add_some_settings(REPORT_SETTINGS, "To score the runs anew, in place of their own")

    export = add("export", commands.export)
    export.add_argument("directory", metavar="RUN_DIR")
    export.add_option("--output", "By default, policy.onnx in the run.", metavar="FILE")
    export.add_switch("--last", "The last policy, not the best.")
    export.add_some_settings(["torso", "agent"], "If the run has its own")

    text = "Run one role of a run that spans hosts."
    node = subparsers.add_parser("node", help=text, description=text, prog="qfleet node")
    _add_roles(node)

    add("list", commands.list_names)
    add("doctor", commands.doctor)
    parser.commands = dict(subparsers.choices)
    return parser


def _add_roles(node: _Parser) -> None:
    subparsers = node.add_subparsers(metavar="ROLE", required=True)
    for command in (nodes.learner, nodes.replay, nodes.actor, nodes.evaluator):
        name, text = command.__name__, command.__doc__
        role = subparsers.add_parser(name, help=text, description=text, prog=f"qfleet node {name}")
        role.set_defaults(command=command)
        role.add_argument("--health-file", metavar="FILE", help="Touched as the role works.")
        role.add_argument(
            "--secret-file",
            metavar="FILE",
            help="Required. The run's secret, the same on every node. The learner makes a "
            "missing one.",
        )
        if command is not nodes.learner:
            role.add_argument("--learner", metavar="HOST[:PORT]", required=True)
        role.add_argument(
            "--patience",
            metavar="SECONDS",
            default="600",
            help="How long to wait for a node that this one needs; none is for ever. [600]",
        )
        node.commands[name] = role

    learner = node.commands["learner"]
    learner.usage = (
        "%(prog)s [PRESET | FILE.toml] --run-dir DIR --secret-file FILE [--setting value ...]"
    )
    learner.add_argument("preset", nargs="?", help=_PRESET_HELP)
    learner.add_argument("--port", metavar="N", default=str(LEARNER_PORT), help="[%(default)s]")
    learner.add_argument("--shards", metavar="N", default="1", help="Replay nodes to expect. [1]")
    learner.add_every_setting()

    replay = node.commands["replay"]
    replay.add_argument("--shard", metavar="N", default="0", help="Counts from 0. [0]")
    replay.add_argument("--port", metavar="N", help=f"[{REPLAY_PORT} plus the shard's number]")
    replay.add_argument(
        "--advertise",
        metavar="HOST",
        help="Where other nodes find this one; by default, its address towards the learner.",
    )
    replay.add_argument("--run-dir", metavar="DIR", help="Where it saves; may be the learner's.")

    for name in ("actor", "evaluator"):
        node.commands[name].add_some_settings(
            ["env", "env_kwargs"],
            "This node's environment",
            "The learner gives the settings. --env is checked against the run's, and "
            "--env-kwargs are laid over the run's.",
        )
