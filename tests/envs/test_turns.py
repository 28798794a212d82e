"""Games of turns as environments, for self-play and for one seat."""

import functools

import numpy as np
import pytest

import qfleet
from qfleet.envs.batched import joined
from qfleet.envs.games import OneSeat, Rule, SelfPlay
from qfleet.envs.spec import DISCOUNT
from tests.agents.games import (
    ByLuck,
    Folding,
    OnlyLast,
    Rope,
    SameBoard,
    SameView,
    Stones,
    takes_one,
    takes_three,
)
from tests.envs.quirky import train_cue
from tests.envs.stepping import batch_of, inspected, tried
from tests.support import in_full_only, train_tiny

STONES = "tests.agents.games:Stones"


def outcomes(env, actions):
    env.reset(seed=0)
    steps = [env.step(action) for action in actions]
    return [(s["observation"], *results, info.get(DISCOUNT)) for s, *results, info in steps]


def test_the_sign_flips_when_the_turn_passes_and_only_then():
    assert outcomes(SelfPlay(Stones()), [0, 1, 2, 0]) == [
        (6, 0, False, False, -1),
        (4, 0, False, False, 1),
        (1, 0, False, False, -1),
        (0, -1, True, False, 0),
    ]


def test_a_time_limit_leaves_the_sign_to_bootstrap_with():
    assert outcomes(SelfPlay(Stones(limit=1)), [0]) == [(6, 0, False, True, -1)]


def test_a_seat_is_paid_for_what_the_others_do():
    env = OneSeat(Stones(players=3), "bob", takes_one)
    assert env.reset(seed=0)[0]["observation"] == 6
    assert outcomes(env, [1, 0]) == [(4, 0, False, False, None), (1, 0, False, False, None)]
    assert outcomes(env, [1, 2]) == [(4, 0, False, False, None), (0, 0.5, True, False, None)]


def test_random_opponents_take_allowed_moves_and_follow_the_seed():
    def piles(seed):
        env = OneSeat(Stones(players=3, pile=5), "cy", None)
        return [env.reset(seed=None if n else seed)[0]["observation"] for n in range(40)]

    assert piles(1) == piles(1) != piles(2)
    assert set(piles(1)) == {0, 1, 3}


def test_a_seat_that_never_moves_is_named():
    with pytest.raises(qfleet.InputError, match="bob never had a turn"):
        tried(Stones, env_kwargs={"pile": 1}, seat="bob")


def own_score(game, seat, seed):
    """By PettingZoo's loop. Every player takes action 0."""
    game.reset(seed=seed)
    total = 0
    for player in game.agent_iter():
        _, reward, terminated, truncated, _ = game.last()
        total += reward * (player == seat)
        game.step(None if terminated or truncated else 0)
    return total


def test_a_seat_scores_as_in_pettingzoo_even_if_it_never_moves():
    env, totals = OneSeat(Folding(), "right", takes_one), []
    for seed in range(30):
        env.reset(seed=seed)
        total, ended = 0, False
        while not ended:
            _, reward, ended, _, _ = env.step(0)
            total += reward
        totals.append(total)
    assert totals == [own_score(Folding(), "right", seed) for seed in range(30)]
    assert set(totals) == {5, -6}


@pytest.mark.parametrize("vectorization", ["sync", *map(in_full_only, ["workers", "subprocess"])])
def test_such_a_game_is_an_episode_but_no_transition(vectorization):
    with batch_of(inspected(Folding, seat="right"), 2, vectorization) as envs:
        envs.reset(0)
        steps = joined([envs.step(np.zeros(2, int)) for _ in range(40)])
    was_folded = steps.reward == 5
    assert was_folded.any()
    assert steps.ended[was_folded].all()
    np.testing.assert_array_equal(steps.taken[steps.ended], ~was_folded[steps.ended])


@pytest.mark.parametrize("agent", ["dqn", *map(in_full_only, ["pqn", "r2d2"])])
def test_so_it_counts_in_a_runs_score(run_dir, agent):
    """Half the games pay 5. In the others the seat's three pulls undo the opponent's."""
    settings = {"seat": "right", "opponent": takes_one, "eval_episodes": 400, "agent": agent}
    if agent == "dqn":
        result = train_cue(run_dir, Folding, **settings)
    else:
        result = qfleet.train(env=Folding, run_dir=run_dir, steps=6000, **settings)
    assert result.summary["eval_return"] == pytest.approx(2.5, abs=0.5)


@pytest.mark.parametrize("place", ["info", "method"])
def test_a_random_opponent_heeds_a_mask_under_any_usual_name(place):
    class Guarded(Rope):
        def reset(self, seed=None, options=None):
            super().reset(seed)
            if place == "method":
                self.action_masks = lambda: [0, 1]
            else:
                self.infos = {player: {"legal_action_mask": [0, 1]} for player in self.agents}

        def step(self, action):
            assert action == 1
            super().step(action)

    with batch_of(inspected(Guarded, seat="right"), 8) as envs:
        assert envs.reset(0)["action_mask"].tolist() == [[False, True]] * 8
        assert all(envs.step(np.ones(8, int)).taken.all() for _ in range(9))


@pytest.mark.parametrize(
    ("game", "cause"),
    [
        (OnlyLast, "pays through last.*`rewards` are all 0"),
        (SameView, "does not show whose turn.*seat=left"),
        (SameBoard, "does not show whose turn"),
    ],
)
def test_a_game_that_self_play_would_misread_is_refused(game, cause):
    with pytest.raises(qfleet.InputError, match=cause):
        tried(game)


def test_a_seat_does_not_miss_such_rewards_either():
    with pytest.raises(qfleet.InputError, match="pays through last"):
        tried(OnlyLast, seat="left")


@pytest.mark.parametrize(
    "game", [Rope, Stones, ByLuck, "pettingzoo.classic.tictactoe.tictactoe:env"]
)
def test_one_view_will_do_if_moves_mean_the_same_to_both(game):
    assert len(tried(game).players) == 2


def test_an_opponent_may_not_cheat():
    with pytest.raises(qfleet.InputError, match="opponent chose 2, which is not an allowed"):
        OneSeat(Stones(pile=2), "bob", takes_three).reset(seed=0)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (STONES, {"env_kwargs": {"players": 3}}, "this game has 3.*seat=ann"),
        (STONES, {"env_kwargs": {"prize": 2}}, "paid (2 and -1|-1 and 2).*seat=ann"),
        ("mpe2.simple_spread.simple_spread:env", {}, "has 3.*seat=agent_0.*parallel_env"),
        (STONES, {"seat": "bobb"}, "Did you mean 'bob'"),
        (STONES, {"agent": "r2d2"}, "Self-play cannot have memory.*seat=ann"),
        (STONES, {"frame_stack": 2}, "Self-play cannot have a frame_stack"),
        (STONES, {"opponent": "minimax"}, "module:callable"),
        ("CartPole-v1", {"seat": "ann"}, "seat is for a game of turns"),
        ("CartPole-v1", {"opponent": takes_one}, "opponent is for a game of turns"),
    ],
)
def test_what_cannot_be_played_is_refused_before_a_run_begins(run_dir, env, settings, message):
    with pytest.raises(qfleet.InputError, match=message):
        train_tiny(run_dir, env, **settings)
    assert not run_dir.exists()


def test_pgx_and_pettingzoo_agree_on_a_game_of_tic_tac_toe():
    pgx = pytest.importorskip("pgx")
    from pettingzoo.classic.tictactoe.tictactoe import raw_env

    from qfleet.envs.adapters.pgx import PgxEnv

    games = []
    for env in (PgxEnv(pgx.make("tic_tac_toe")), SelfPlay(raw_env())):
        env.reset(seed=3)
        steps = [env.step(action) for action in (0, 3, 1, 4, 8, 5)]
        games.append([(r, done, info[DISCOUNT]) for _, r, done, _, info in steps])
        np.testing.assert_array_equal(steps[2][0]["observation"].sum(axis=(0, 1)), [1, 2])
    assert games[0] == games[1] == [(0, False, -1)] * 5 + [(1, True, 0)]


def test_a_rule_may_be_a_partial_of_a_class_whose_objects_can_be_called():
    class Picks:
        def __init__(self, place):
            self.place = place

        def __call__(self, observation):
            return observation[self.place]

    with pytest.raises(qfleet.InputError, match=r"\(its objects have no __call__\)"):
        Rule("mine", object)
    assert Rule("mine", functools.partial(Picks, 1))([4, 5], {}) == 5
