"""Games of turns as environments, for self-play and for one seat."""

import numpy as np
import pytest

import qfleet
from qfleet.envs.dm import DISCOUNT
from qfleet.envs.turns import OneSeat, SelfPlay
from tests.agents.games import Stones, takes_one, takes_three
from tests.support import train_tiny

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
    assert set(piles(1)) == {1, 3}


def test_a_seat_that_never_moves_is_named():
    with pytest.raises(qfleet.InputError, match="bob never had a turn"):
        OneSeat(Stones(pile=1), "bob", None).reset(seed=0)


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

    from qfleet.envs.in_jax.pgx import PgxEnv

    games = []
    for env in (PgxEnv(pgx.make("tic_tac_toe")), SelfPlay(raw_env())):
        env.reset(seed=3)
        steps = [env.step(action) for action in (0, 3, 1, 4, 8, 5)]
        games.append([(r, done, info[DISCOUNT]) for _, r, done, _, info in steps])
        np.testing.assert_array_equal(steps[2][0]["observation"].sum(axis=(0, 1)), [1, 2])
    assert games[0] == games[1] == [(0, False, -1)] * 5 + [(1, True, 0)]
