"""`qfleet compare`."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from qfleet.cli import main
from tests.envs import quirky
from tests.support import in_full_only, train_tiny

INVENTORY = ["examples.inventory:reorder", "random", "--env", "examples.inventory:Inventory"]
RULE = f"{quirky.__name__}:name_the_cue"


def compared(capsys, *words):
    capsys.readouterr()
    assert main(["compare", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def means(result):
    return [each["mean_return"] for each in result["contenders"]]


def first_allowed(observation, info):
    return int(np.argmax(info["action_mask"]))


class Remembers:
    def __init__(self):
        self.is_first = True

    def __call__(self, observation):
        was_first, self.is_first = self.is_first, False
        return (quirky.name_the_cue(observation) + (not was_first)) % 3


def takes_two(observation, env):
    return 0


def test_the_rule_has_its_known_score_and_differences_are_paired(capsys):
    result = compared(capsys, *INVENTORY)
    assert means(result)[0] == pytest.approx(227_440, abs=1)
    paired = stats.ttest_rel(*(each["returns"] for each in result["contenders"]))
    assert result["differences"][0]["interval"] == pytest.approx(paired.confidence_interval())


@pytest.mark.parametrize("env", ["Cue", "GlobalRandom"])
def test_all_meet_the_same_episodes(capsys, env):
    result = compared(capsys, "random", "random", "--env", f"{quirky.__name__}:{env}")
    assert np.ptp(result["contenders"][0]["returns"]) > 0
    assert result["differences"][0]["interval"] == [0, 0]


def test_a_rule_may_remember_or_read_the_info(capsys):
    assert means(
        compared(capsys, RULE, f"{__name__}:Remembers", "--env", f"{quirky.__name__}:Cue")
    ) == [10, 1]
    guarded = ["--env", f"{quirky.__name__}:Guarded", "--env-kwargs", "place=method/action_masks"]
    assert means(
        compared(capsys, f"{__name__}:first_allowed", "random", *guarded)
    ) == pytest.approx([10 / 3, 5], abs=0.5)


def test_a_run_as_a_table_and_a_picture(tmp_path, capsys):
    run = quirky.train_cue(tmp_path / "$a_b^$").run_dir
    assert main(["compare", str(run), "random", RULE, "--plot", str(tmp_path / "a.png")]) == 0
    _, ours, random, rule, _ = capsys.readouterr().out.splitlines()
    assert ours.split() == [str(run), "10", "10", "to", "10"]
    assert random.endswith("the first is better")
    assert rule.endswith("no clear difference")
    assert Image.open(tmp_path / "a.png").width == 1500
    other = shutil.copytree(run, tmp_path / "other")
    (other / "config.toml").write_text(
        (run / "config.toml").read_text().replace(":Cue", ":Alternating")
    )
    assert main(["compare", str(run), str(other)]) == 2
    assert "Choose one for all by --env." in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "tests.toy_envs:forks", "env_kwargs": {"mode": "SameStep"}},
        {"env": "tests.toy_envs:Fading"},
        in_full_only({"env": "mpe2.simple_spread_v4:parallel_env"}),
        in_full_only({"env": "Pendulum-v1", "agent": "bdq", "frame_stack": 2}),
        in_full_only({"memory": "gru", "sequence_length": 8}),
    ],
)
def test_every_kind_of_run_can_be_compared_with_itself(run_dir, capsys, settings):
    train_tiny(run_dir, steps=160, **settings)
    result = compared(capsys, run_dir, run_dir, "random", "--episodes", 3)
    first, second, _ = result["contenders"]
    assert first["returns"] == second["returns"]
    assert result["differences"][0]["interval"] == (None if first["are_identical"] else [0, 0])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["random"], "at least two"),
        (INVENTORY[:2], "--env"),
        (["rnadom", "random"], "not a run directory"),
        ([f"{__name__}:takes_two", *INVENTORY[1:]], "def rule(observation)"),
        ([*INVENTORY, "--episodes", "1"], "at least 2"),
        ([*INVENTORY, "--plot", "a.txt"], ".png"),
    ],
)
def test_bad_input(capsys, words, cause):
    assert main(["compare", *words]) == 2
    assert cause in capsys.readouterr().err
