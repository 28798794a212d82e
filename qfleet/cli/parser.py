"""The commands and their arguments."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import qfleet
from qfleet.cli import commands, nodes
from qfleet.cli.flags import add_all_settings, add_settings, add_undeclared
from qfleet.cli.nodes import LEARNER_PORT, REPLAY_PORT
from qfleet.config import trust
from qfleet.config.declare import Declaration, checked
from qfleet.config.presets import PRESETS
from qfleet.config.settings import SCORE_SETTINGS
from qfleet.errors import InputError, unknown_name

Command = Callable[..., None]
_OF_PLAY = list(dict.fromkeys([*SCORE_SETTINGS, *trust.OF_PLAY]))


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a setting is added.
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Before 3.14, -1e3 was a flag.
        self.roles: dict[str, _Parser] = {}

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> tuple[Command, dict[str, Any]]:
    parser, by_name = _build()
    if not argv or argv[0].startswith("-"):
        parser.parse_args(argv or ["--help"])
    if argv[0] not in by_name:
        raise unknown_name("command", argv[0], by_name)
    subparser, words = by_name[argv[0]], argv[1:]
    if argv[0] == "node" and words and not words[0].startswith("-"):
        if words[0] not in subparser.roles:
            raise unknown_name("role", words[0], subparser.roles)
        subparser, words = subparser.roles[words[0]], words[1:]
    flags = subparser._option_string_actions
    given = dict.fromkeys(word.partition("=")[0] for word in words if re.match(r"--.", word))
    for flag in (flag for flag in given if flag not in flags):
        is_taken = flag in ("--command", "--directory", "--preset")  # By other arguments.
        if is_taken or "--steps" not in flags or not _may_name_users_agent(words):
            raise unknown_name("setting", flag, flags, f"See `{subparser.prog} --help`.")
        add_undeclared(subparser, flag)
    arguments = vars(subparser.parse_args(words))
    return arguments.pop("command"), arguments


def _may_name_users_agent(words: Sequence[str]) -> bool:
    """By a flag, or in a config file or a run. Such an agent may declare any setting."""
    return bool(re.search(r"--agent[ =]\S+:", " ".join(words))) or any(map(os.path.exists, words))


def _whole(least: int, most: int) -> Callable[[str], int]:
    declared = {"it": Declaration((int,), None, "", at_least=least, at_most=most)}

    def read(text: str) -> int:
        try:
            return checked(declared, {"it": text})["it"]
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None

    return read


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
    train.add_argument(
        "--seeds",
        nargs="+",
        metavar="N",
        help="One run for each: in turn, or all at once if compiled.",
    )
    add_all_settings(train)

    resume = add("resume", commands.resume, "%(prog)s RUN_DIR [--steps N] [--setting value ...]")
    resume.add_argument("directory", metavar="RUN_DIR")
    add_all_settings(resume)

    evaluate = add("eval", commands.evaluate)
    evaluate.add_argument("directory", metavar="RUN_DIR")
    evaluate.add_argument("--episodes", metavar="N", help="By default, the run's eval_episodes.")
    evaluate.add_argument("--json", action="store_true", help="Prints every return too.")
    evaluate.add_argument("--last", action="store_true", help="The last policy, not the best.")
    evaluate.add_argument("--video", metavar="FILE", help="Films an episode: .gif or .mp4.")
    evaluate.add_argument(
        "--record", metavar="FILE", help="Writes the episodes as demonstrations: .safetensors."
    )
    evaluate.add_argument(
        "--data",
        metavar="FILE",
        default=argparse.SUPPRESS,
        help="A log from which to estimate the policy's return, with no environment.",
    )
    overrides = evaluate.add_argument_group("In place of the run's own settings")
    add_settings(overrides, ["seed", *_OF_PLAY, "columns", "one_decision"])

    compare = add("compare", commands.compare)
    compare.add_argument(
        "contenders",
        nargs="+",
        metavar="CONTENDER",
        help="A run directory, random, or a rule as module:callable.",
    )
    compare.add_argument(
        "--episodes", metavar="N", type=_whole(2, 10**7), default=100, help="[100]"
    )
    compare.add_argument(
        "--seed",
        dest="first_seed",
        metavar="N",
        type=_whole(0, 2**30),
        default=10_000,
        help="Of the first episode. The others count up from it. [10000]",
    )
    compare.add_argument("--json", action="store_true", help="Prints every return too.")
    compare.add_argument("--plot", metavar="FILE", help="Draws the intervals: .png, .svg or .pdf.")
    compare.add_argument("--last", action="store_true", help="Last policies, not the best.")
    overrides = compare.add_argument_group("In place of the runs' own settings")
    add_settings(overrides, [*_OF_PLAY, "action_bins"])

    tune = add(
        "tune", commands.tune, "%(prog)s [PRESET | FILE.toml] [--trials N] [--setting value ...]"
    )
    tune.add_argument(
        "preset", nargs="?", help="As for train. A setting that you give is not searched."
    )
    tune.add_argument("--trials", metavar="N", type=_whole(1, 10**4), default=20, help="[20]")
    add_all_settings(tune)

    plot = add("plot", commands.plot)
    plot.add_argument("directories", nargs="+", metavar="RUN_DIR", help="Or a folder of runs.")
    plot.add_argument("--x", choices=["steps", "time"], default="steps")
    plot.add_argument("--metric", default="episode_return", help="A name in metrics.jsonl.")
    plot.add_argument("--output", metavar="FILE", help="By default, curve.png in the first folder.")

    export = add("export", commands.export)
    export.add_argument("directory", metavar="RUN_DIR")
    export.add_argument("--output", metavar="FILE", help="By default, policy.onnx in the run.")
    export.add_argument("--last", action="store_true", help="The last policy, not the best.")
    add_settings(export, ["torso", "agent"])

    text = "Run one role of a run that spans hosts."
    _add_roles(subparsers.add_parser("node", help=text, description=text, prog="qfleet node"))

    add("list", commands.list_names)
    add("doctor", commands.doctor)
    return parser, dict(subparsers.choices)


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
        node.roles[name] = role

    learner = node.roles["learner"]
    learner.usage = (
        "%(prog)s [PRESET | FILE.toml] --run-dir DIR --secret-file FILE [--setting value ...]"
    )
    learner.add_argument("preset", nargs="?", help=f"{', '.join(PRESETS)}, or a config file.")
    learner.add_argument("--port", metavar="N", default=str(LEARNER_PORT), help="[%(default)s]")
    learner.add_argument("--shards", metavar="N", default="1", help="Replay nodes to expect. [1]")
    add_all_settings(learner)

    replay = node.roles["replay"]
    replay.add_argument("--shard", metavar="N", default="0", help="Counts from 0. [0]")
    replay.add_argument("--port", metavar="N", help=f"[{REPLAY_PORT} plus the shard's number]")
    replay.add_argument(
        "--advertise",
        metavar="HOST",
        help="Where other nodes find this one; by default, its address towards the learner.",
    )
    replay.add_argument("--run-dir", metavar="DIR", help="Where it saves; may be the learner's.")

    for name in ("actor", "evaluator"):
        own = node.roles[name].add_argument_group(
            "This node's environment",
            "The learner gives the settings. --env is checked against the run's, and "
            "--env-kwargs are laid over the run's.",
        )
        add_settings(own, ["env", "env_kwargs"])
