"""Batched inference beside the learner."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qfleet.actors.forward import Forward
from qfleet.actors.inference import InferenceServer
from qfleet.config.layers import new_config
from qfleet.runs.task import Task
from tests.actors.untrained import random_params
from tests.agents.test_family import learn
from tests.support import LAUNCHPAD, RAY, in_full_only, rows_of, wait_for


class Gated(Forward):
    """Holds its first pass until it is let go, and notes the size of each."""

    def __init__(self, algorithm):
        super().__init__(algorithm)
        self.sizes, self.may_go = [], threading.Event()

    def __call__(self, params, observation):
        self.sizes.append(len(observation["observation"]))
        self.may_go.wait()
        return super().__call__(params, observation)


@pytest.fixture(scope="module")
def algorithm():
    settings = {"env": "CartPole-v1", "agent": "r2d2", "hidden_sizes": [8], "memory_size": 8}
    return Task.of(new_config(None, settings)).algorithm


def ask_together(server, forward, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = [pool.submit(server.choose, requests[0])]
        wait_for(lambda: forward.sizes)
        answers += [pool.submit(server.choose, request) for request in requests[1:]]
        wait_for(lambda: len(server._requests) == len(requests) - 1)
        forward.may_go.set()
    return answers


def requests_for(algorithm, count):
    random, example = np.random.default_rng(0), algorithm.example()
    return [
        {name: random.random((2, *x.shape[1:])).astype(x.dtype) for name, x in example.items()}
        for _ in range(count)
    ]


def test_requests_that_wait_share_a_pass_and_each_gets_its_own_answer(algorithm):
    params, forward = random_params(algorithm), Gated(algorithm)
    requests = requests_for(algorithm, 4)
    answers = ask_together(InferenceServer(forward, lambda: params), forward, requests)
    assert forward.sizes == [2, 8]
    alone = Forward(algorithm)
    for request, answer in zip(requests, answers, strict=True):
        expected = alone(params, request)
        jax.tree.map(
            lambda *x: np.testing.assert_allclose(*x, atol=1e-5), answer.result(), expected
        )


def test_a_pass_that_fails_tells_all_who_asked_and_the_next_works(algorithm):
    params, forward = random_params(algorithm), Gated(algorithm)
    server, requests = InferenceServer(forward, lambda: params), requests_for(algorithm, 3)
    requests[2]["observation"] = np.zeros((2, 1, 7), np.float32)
    errors = [answer.exception() for answer in ask_together(server, forward, requests)]
    assert list(map(type, errors)) == [type(None), ValueError, ValueError]
    assert server.choose(requests[1]).values.shape == (2, 2)


@pytest.mark.parametrize("pairing", [in_full_only(LAUNCHPAD), RAY])
@pytest.mark.full
def test_actors_that_never_run_the_network_learn_to_remember(tmp_path, run_dir, pairing):
    def torso(observation):
        (tmp_path / f"traced-{os.getpid()}-{len(observation['cue'])}").touch()
        return hk.Linear(32)(jnp.stack([observation["cue"], observation["asks"][:, 0]], 1) * 1.0)

    settings = {"actors": 2, "envs_per_actor": 7, "inference": "learner", "torso": torso}
    settings |= {"steps": 6000, "eval_episodes": 16, "discount": 0.8}
    result = learn(run_dir, "tests.agents.recall:GuardedCue", "r2d2", **settings | pairing)
    assert result.summary["eval_return"] == 1
    assert {row.get("policy_lag", 0) for row in rows_of(run_dir)} == {0}
    # One process ran it on the actors' batches of seven, and it is the one that ran it on most.
    sizes = [tuple(map(int, path.name.split("-")[1:])) for path in tmp_path.glob("traced-*")]
    learner = max(sizes, key=lambda pair: pair[1])[0]
    assert {pid for pid, size in sizes if size in (7, 14)} == {learner}
