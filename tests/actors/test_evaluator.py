import pytest

from qfleet.actors.forward import Forward
from qfleet.actors.greedy import greedy_sample
from qfleet.agents.assemble import make_algorithm
from qfleet.config.layers import new_config
from qfleet.envs.batched import SyncEnvs
from qfleet.envs.spaces import make_spec
from tests.actors.untrained import random_params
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
    config = new_config(None, {"env": "unused"} | settings)
    algorithm = make_algorithm(config, spec)
    params = random_params(algorithm)
    assert greedy_sample(Forward(algorithm), params, envs, config, seed=0).returns == expected
