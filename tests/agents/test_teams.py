"""PettingZoo environments."""

import numpy as np
import pytest
from pettingzoo import ParallelEnv

import qfleet
from qfleet.cli import main
from qfleet.envs.games import Team
from tests.agents.tasks import Pair
from tests.agents.test_family import exported, learn, task
from tests.support import LAUNCHPAD, RAY, train_tiny

# With little exploration, two agents that are both wrong may never try being right together.
PAIR = {"steps": 5000, "discount": 0.5, "v_min": 0, "v_max": 2, "actors": 2, "epsilon": 0.5}
BEST = 1.5  # The mean of 2 for `left`, and 1 for `right`, who leaves after a step.


@pytest.mark.full
@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("rainbow", {"vectorization": "subprocess"}),
        ("q-lambda", {"frame_stack": 2, "discounts": (0.25, 0.5)}),
    ],
)
def test_agents_that_share_a_network_learn_different_roles(run_dir, agent, settings):
    assert learn(run_dir, task("Pair"), agent, **PAIR | settings).summary["eval_return"] == BEST


@pytest.mark.full
@pytest.mark.parametrize("pairing", [LAUNCHPAD, RAY])
def test_a_fleet_trains_a_team(run_dir, pairing):
    assert learn(run_dir, task("Pair"), **PAIR | pairing).summary["eval_return"] == BEST


@pytest.mark.full
def test_a_teams_policy_speaks_pettingzoo_and_its_play_can_be_recorded(run_dir, tmp_path):
    learn(run_dir, task("Pair"), **PAIR)
    policy, env, total = qfleet.load(run_dir), Pair(), 0
    observations, infos = env.reset(seed=0)
    while env.agents:
        masks = {agent: infos[agent]["action_mask"] for agent in env.agents}
        actions = policy({agent: observations[agent] for agent in env.agents}, masks)
        observations, rewards, _, _, infos = env.step(actions)
        total += rewards["left"]
    assert total == 2
    shown = {
        "observation": np.zeros((1, 2), np.int32),
        "action_mask": np.array([[[1, 1, 0]] * 2]) > 0,
    }
    assert exported(run_dir).run(["action"], shown)[0].tolist() == [[0, 1]]
    with pytest.raises(qfleet.InputError, match=r"a dict with keys among \['left', 'right'\]"):
        policy(0, {})

    file = tmp_path / "shown.safetensors"
    assert main(["eval", str(run_dir), "--record", str(file), "--episodes", "20"]) == 0
    settings = {"demonstrations": file, "pretraining_steps": 200, "steps": 10}
    assert (
        learn(tmp_path / "pupil", task("Pair"), "dqfd", **settings).summary["eval_return"] == BEST
    )


def test_a_team_that_cannot_share_a_network_is_refused(run_dir):
    message = r"action_space of right is Discrete\(4\), but that of left"
    with pytest.raises(qfleet.InputError, match=message):
        train_tiny(run_dir, task("Pair"), env_kwargs={"sizes": (3, 4)})


def test_an_agent_that_is_given_no_reward_gets_none():
    class Terse(Pair):
        def step(self, actions):
            observations, _, *others = super().step(actions)
            return observations, {"left": 3.0}, *others

    masks = (team := Team(Terse())).reset(seed=0)[1]["action_mask"]
    assert team.step([mask.argmax() for mask in masks])[1] == 1.5


def test_a_team_that_does_not_list_its_agents_is_refused(run_dir):
    with pytest.raises(qfleet.InputError, match="must list its possible_agents"):
        train_tiny(run_dir, lambda: ParallelEnv())
