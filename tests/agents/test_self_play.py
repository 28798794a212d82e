"""Whole runs on games of turns, against minimax."""

import contextlib
import json

import numpy as np
import pytest

import qfleet
from qfleet.cli import main
from qfleet.config.layers import new_config
from qfleet.runs.task import Task
from tests.agents.games import PILE, minimax, shown
from tests.agents.test_family import learn
from tests.support import LAUNCHPAD, RAY, in_full_only, rows_of

GAMES = "tests.agents.games"
STONES, GAMMA = f"{GAMES}:Stones", 0.9


def assert_minimax(run_dir, tolerance):
    policy = qfleet.load(run_dir, last=True)
    for pile in range(1, PILE + 1):
        wanted = [minimax(pile, a, GAMMA) if a < pile else -np.inf for a in range(3)]
        np.testing.assert_allclose(policy.q_values(shown(pile)), wanted, atol=tolerance)


def said(capsys, *words):
    capsys.readouterr()
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    settings = {"discount": GAMMA, "eval_every": 1000, "opponent": f"{GAMES}:perfect"}
    return learn(tmp_path_factory.mktemp("stones"), STONES, **settings).run_dir


def test_values_are_those_of_minimax_though_a_player_may_move_twice(solved):
    assert_minimax(solved, 0.05)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"agent": "c51"}, id="c51"),
        *(
            in_full_only(pytest.param(settings, id=name))
            for name, settings in {
                "qr-dqn": {"agent": "qr-dqn"},
                "hl_gauss": {"hl_gauss": True},
                "boot-dqn": {"agent": "boot-dqn", "epsilon": 0.5, "steps": 6000},
                "pqn": {"agent": "pqn", "trace_decay": 0, "steps": 10_000},
                "time limit": {"env_kwargs": {"limit": 4}},
            }.items()
        ),
        in_full_only(RAY),
        in_full_only(LAUNCHPAD),
    ],
)
def test_each_kind_of_loss_and_each_engine_finds_them(run_dir, settings):
    learn(run_dir, STONES, discount=GAMMA, **settings)
    assert_minimax(run_dir, 0.12)


@pytest.mark.full
@pytest.mark.parametrize("vectorization", ["workers", "subprocess"])
def test_the_turn_passes_in_other_processes_too(vectorization):
    task = Task.of(new_config(None, {"env": STONES}))
    with contextlib.closing(task.source.make_batched(task.spec, 2, vectorization, 0)) as envs:
        envs.reset(0)
        steps = [envs.step(np.array(actions)) for actions in ([0, 1], [2, 1], [2, 0])]
    # Taking two keeps the turn, and taking the last stone loses.
    assert [step.discount.tolist() for step in steps] == [[-1, 1], [-1, 1], [0, -1]]
    assert steps[-1].reward.tolist() == [-1, 0]


@pytest.mark.full
def test_long_returns_flip_their_sign_with_each_turn(run_dir):
    """With a pile of 3, greedy play follows the first move, so no exploration biases the return."""
    settings = {"n_step": 3, "epsilon_end": 0.02, "epsilon_decay_steps": 300, "discount": GAMMA}
    learn(run_dir, STONES, env_kwargs={"pile": 3}, max_replay_size=1000, steps=6000, **settings)
    best = max(minimax(3, action, GAMMA) for action in range(3))
    assert qfleet.load(run_dir).q_values(shown(3)).max() == pytest.approx(best, abs=0.1)


def test_evaluation_plays_both_sides_against_each_opponent(solved, capsys):
    starter = max(minimax(PILE, action, 1) for action in range(3))
    assert said(capsys, "eval", solved, "--episodes", 6)["returns"] == [starter, -starter] * 3
    last = rows_of(solved)[-1]
    assert last["eval_return"] == 0 < last["eval_against_random"]
    assert "eval_against_kept" in last
    against_random = said(capsys, "eval", solved, "--opponent", "random", "--episodes", 200)
    assert against_random["mean_return"] > 0.5


def test_an_opponent_that_cheats_in_evaluation_is_named(solved, capsys):
    assert main(["eval", str(solved), "--opponent", f"{GAMES}:takes_three"]) == 2
    assert "opponent chose 2" in capsys.readouterr().err


def test_compare_plays_contenders_against_each_other(solved, capsys):
    result = said(capsys, "compare", solved, f"{GAMES}:perfect", "random", "--episodes", 20)
    equals, against_random, _ = result["matches"]
    assert (equals["wins"], equals["draws"], equals["losses"]) == (20, 0, 20)
    assert against_random["wins"] > against_random["losses"]
    assert max(result["contenders"][2]["returns"]) <= 0


@pytest.mark.full
def test_one_seat_of_three_learns_to_use_its_opponents(run_dir):
    settings = {"seat": "bob", "opponent": f"{GAMES}:takes_one", "env_kwargs": {"players": 3}}
    assert learn(run_dir, STONES, **settings).summary["eval_return"] == 0.5
    assert qfleet.resume(run_dir, steps=3200).summary["eval_return"] == 0.5


@pytest.mark.full
@pytest.mark.parametrize("settings", [{"launch": "compiled"}, {}, {"seat": "player_1"}], ids=str)
def test_pgx_learns_to_beat_random_play(run_dir, settings):
    pytest.importorskip("pgx")
    settings = {"steps": 20_000, "hidden_sizes": (64, 64), "eval_episodes": 200} | settings
    assert learn(run_dir, "pgx:tic_tac_toe", **settings).summary["eval_return"] > 0.6
