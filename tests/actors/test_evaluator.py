import numpy as np
import pytest

from qfleet.actors.evaluator import greedy_returns
from qfleet.envs.batched import SyncEnvs
from qfleet.envs.spaces import make_spec
from qfleet.settings.config import Config
from tests.toy_envs import Counting


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"eval_episodes": 5}, [1, 50, 1, 50, 1]),
        ({"eval_episodes": 2, "eval_max_steps": 7}, [1, 7]),
    ],
)
def test_short_episodes_do_not_crowd_out_long_ones(settings, expected):
    spec = make_spec(Counting.observation_space, Counting.action_space, {})
    envs = SyncEnvs([Counting(length=1), Counting(length=50)], spec)
    config = Config(env="unused", **settings)
    assert greedy_returns(lambda *_: np.zeros((2, 2)), None, envs, config, seed=0) == expected
