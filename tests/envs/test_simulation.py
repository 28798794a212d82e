"""Simulators that call the agent, steps with durations, and several decision makers."""

import threading
import traceback

import numpy as np
import pytest
import simpy

import qfleet
from benchmarks.simulators import timed_queue
from benchmarks.simulators.shop_env import ShopEnv
from examples.shop import Shop, atcs, dispatching
from qfleet.actors.adders import make_adder
from qfleet.actors.streams import StreamAdder
from qfleet.config.layers import new_config
from qfleet.envs.games import EachForItself
from tests.envs.lists import Timed, best_trip, couriers
from tests.envs.quirky import planned
from tests.envs.stepping import batch_of, inspected
from tests.envs.test_team_rewards import Crew, duel
from tests.support import LAUNCHPAD, RAY, in_full_only, layout_of, train_tiny


def transitions(env, steps, **settings):
    """Plays action 0 in one copy, in blocks of one step: (shown, reward, discount, shown next)."""
    found = inspected(env, own_rewards=settings.get("own_rewards", False))
    settings = {"n_step": 1, "discount": 0.5, "time_unit": 1} | settings
    config, layout = new_config(None, {"env": "-"} | settings), layout_of(found.spec, **settings)
    kind, name = StreamAdder if found.spec.has_streams else None, found.spec.fields[0].name
    shown, items = [], []
    with batch_of(found, 1, "sync") as envs:
        adder = make_adder(config, layout, 0, envs.reset(0), config.discount, kind)
        keep_from = 0
        for _ in range(steps):
            adder.add(np.zeros(1, int), envs.step(np.zeros(1, int)))
            block = adder.build()
            shown += (
                block.observations[name].reshape(len(block.observations[name]), -1)[:, 0].tolist()
            )
            assert (block.pointers["s_tm1"] >= keep_from).all()
            keep_from, fields = block.keep_from, block.fields
            before, after = (block.pointers[x][:, 0] for x in ("s_tm1", "s_t"))
            items += zip(before, fields["r_t"], fields["discount_t"], after, strict=True)
    return sorted((shown[s], r, d, shown[s_t] if d else None) for s, r, d, s_t in items)


@qfleet.simulation
def on_paper(agent, seed):
    agent.reward(100, time=-3)  # Nothing was decided yet.
    agent.choose(2, 10, time=0)
    agent.reward(4, time=1)
    agent.reward(8, time=2)
    agent.choose(2, 20, time=3)
    agent.reward(16)
    agent.choose(2, 30, time=4)
    agent.reward(32, time=6)


def test_returns_with_durations_are_those_worked_out_on_paper():
    assert transitions(on_paper, 3) == [
        (10, 2 + 2, 1 / 8, 20),
        (20, 16, 1 / 2, 30),
        (30, 8, 0, None),
    ]
    two_steps = [(10, 4 + 16 / 8, 1 / 16, 30), (20, 16 + 8 / 2, 0, None), (30, 8, 0, None)]
    assert transitions(on_paper, 3, n_step=2) == two_steps
    assert transitions(on_paper, 3, time_unit=None)[0] == (10, 12, 0.5, 20)
    assert on_paper(lambda decision: 0) == 160
    assert transitions(Timed, 1, time_unit=2)[0][1:3] == (3, 0.25)


@qfleet.simulation
def interleaved(agent, seed):
    agent.choose(2, 1, time=0, who="ann")
    agent.reward(7, who="bob")  # He has not come yet.
    agent.choose(2, 101, time=1, who="bob")
    agent.reward(4, time=2, who="ann")
    agent.reward(200, time=2, who="bob")
    agent.choose(2, 102, time=2, who="bob")
    agent.reward(16, time=3)
    agent.choose(2, 2, time=4, who="ann")
    agent.reward(800, time=5, who="bob")


def test_interleaved_streams_never_mix():
    assert transitions(interleaved, 4) == [
        (1, 4 / 4 + 16 / 8, 1 / 16, 2),
        (2, 0, 0, None),
        (101, 200 / 2, 1 / 2, 102),
        (102, 16 / 2 + 800 / 8, 0, None),
    ]
    assert transitions(interleaved, 4, n_step=2)[2] == (101, 100 + 16 / 4 + 800 / 16, 0, None)


def test_those_who_never_come_back_are_learned_from_in_an_endless_simulation():
    @qfleet.simulation
    def customers(agent, seed):
        for number in range(10**9):
            agent.choose(2, number, time=number, who=number)
            agent.reward(number, who=number)

    assert transitions(customers, 15) == [(x, x, 0, None) for x in range(6)]


class Late(Crew):
    """Bob joins after 4 steps of 10, and a time limit ends it. Each earns 1 a step."""

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["ann"], 0
        return self.show(), self.infos()

    def step(self, actions):
        self.time += 1
        self.agents = self.possible_agents[: 1 + (self.time >= 4)]
        shown, infos, cut = self.show(), self.infos(), dict.fromkeys(self.agents, self.time == 10)
        self.agents = self.agents if self.time < 10 else []
        return shown, dict.fromkeys(actions, 1), dict.fromkeys(shown, False), cut, infos

    def show(self):
        return {x: np.float32([self.time + 100 * (x == "bob"), 0, 0]) for x in self.agents}


def test_a_parallel_games_agents_have_streams_that_a_time_limit_does_not_end():
    times = [*range(10), *range(104, 110)]
    assert transitions(Late, 18, own_rewards=True) == [(x, 1, 0.5, x + 1) for x in times]
    (env := EachForItself(Late())).reset(seed=0)
    steps = [env.step(0) for _ in range(18)]
    assert (sum(step[1] for step in steps), steps[-1][2:4]) == (8, (False, True))


def test_agents_that_are_no_team_get_their_own_rewards_unless_the_user_forbids_it():
    assert planned(Late, steps=1000).config.own_rewards
    assert not planned(Crew, steps=1000).config.own_rewards
    with pytest.raises(qfleet.InputError, match="bob is absent at reset"):
        planned(Late, own_rewards=False)


def test_opposed_agents_each_learn_to_win(run_dir):
    result = train_tiny(run_dir, lambda: Crew(duel), steps=4000, discount=0.0, samples_per_insert=8)
    for cue, shown in enumerate(np.eye(3, dtype=np.float32)):
        assert result.policy({"ann": shown, "bob": shown}) == {"ann": cue, "bob": cue}
    assert qfleet.compare(result, "random", episodes=2)["contenders"][0]["mean_return"] == 0


@pytest.mark.parametrize("unit", [1e-9, 1, 86_400])
def test_the_unit_of_time_does_not_change_the_discount_of_a_step(unit):
    configs = [planned(Timed, env_kwargs={"unit": x}, steps=9000).config for x in (1, unit)]
    per_step = [x.discount ** (y / x.time_unit) for x, y in zip(configs, (1, unit), strict=True)]
    assert per_step[0] == pytest.approx(per_step[1])
    assert per_step[0] ** 2.5 == pytest.approx(0.96, abs=0.005)  # A step takes 1 or 4.


def test_a_task_with_no_end_is_learned_and_scored_by_its_rate(run_dir):
    settings = {"steps": 3000, "samples_per_insert": 8, "eval_episodes": None}
    result = train_tiny(run_dir, Timed, env_kwargs={"unit": 60}, **settings)
    assert result.summary["eval_measure"] == "reward per unit of time"
    assert result.summary["eval_return"] == pytest.approx(1 / 60)
    rates = qfleet.compare(result, lambda observation: 0, episodes=2)["contenders"]
    assert [x["mean_return"] for x in rates] == pytest.approx([1 / 60, 3 / 240])


def test_a_faulty_duration_is_refused_unless_it_is_ignored():
    with pytest.raises(qfleet.RunError, match=r"must be a finite number.*time_unit=none"):
        transitions(lambda: Timed(unit=-1), 1)
    assert transitions(lambda: Timed(unit=-1), 1, time_unit=None)[0][2] == 0.5


def test_the_same_function_is_the_model_the_environment_and_the_way_to_play():
    def by_priority(queue, family, now):
        rows = [(x.work, x.due - x.work - now, x.weight, x.family != family) for x in queue]
        return atcs({"options": np.array(rows)})

    (shop := Shop(by_priority, 3, jobs=60, backlog=8)).sim.run()
    assert dispatching(atcs, 3) == pytest.approx(-shop.cost)
    played = qfleet.compare(atcs, "random", env=dispatching, episodes=2, seed=3)
    assert played["contenders"][0]["returns"][0] == pytest.approx(-shop.cost)


def test_the_timed_queues_rates_are_those_of_its_simulation():
    def rule(decision):
        return min(decision["observation"], 2)

    rate = qfleet.evaluate(rule, env=timed_queue.timed_queue, eval_max_steps=None, episodes=20)
    assert rate["mean_return"] == pytest.approx(timed_queue.rate_of(rule), rel=0.05)
    assert timed_queue.rate_of(rule) < timed_queue.best_rate() < 1.1 * timed_queue.rate_of(rule)


def test_an_exception_has_the_users_own_frames(run_dir):
    def faulty_line(sim, agent):
        for step in range(10**9):
            yield sim.timeout(1 + agent.choose(2, step, time=sim.now) / (300 - step))

    def model(agent, seed):
        sim = simpy.Environment()
        sim.process(faulty_line(sim, agent))
        sim.run()

    with pytest.raises(ZeroDivisionError) as caught:
        train_tiny(run_dir, qfleet.simulation(model), steps=2000)
    assert "in faulty_line" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_every_episode_is_unwound_when_a_run_ends(run_dir, is_interrupted):
    running, threads = [], set()

    def model(agent, seed):
        running.append(seed)
        threads.add(threading.get_ident())
        try:
            for step in range(10**9):
                agent.reward(agent.choose(2, step))
                if is_interrupted and step == 100:
                    raise KeyboardInterrupt
        finally:
            running.remove(seed)

    try:
        train_tiny(run_dir, qfleet.simulation(model), eval_max_steps=5)
    except KeyboardInterrupt:
        assert is_interrupted
    assert (running, threads) == ([], {threading.get_ident()})


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([{"options": []}], "There are 0 options"),
        ([{"options": 5000}], "takes 1 to 4,096"),
        ([{"options": "ab"}], "must be a count, or a list"),
        ([{"options": [object()]}], "vars"),
        ([{"options": [[1], [1, 2]]}], "as many numbers"),
        ([{"options": [{"a": 1}, {"b": 1}]}], "same names"),
        ([{"options": 2}, {"options": [1, 2]}], "count in every call"),
        ([{"options": 2, "time": 2}, {"options": 2, "time": 1}], "went back, from 2 to 1"),
        ([{"options": 2, "time": 2}, {"options": 2}], "time to every call"),
        ([{"options": 2}, {"options": 2, "who": 1}], "who to every call"),
        ([{"options": 2, "time": "noon"}], "time must be a finite number"),
    ],
)
def test_faulty_calls_are_named(calls, message):
    model = qfleet.simulation(lambda agent, seed: [agent.choose(**call) for call in calls])
    with pytest.raises(qfleet.InputError, match=message):
        model(lambda decision: 0)


def test_a_count_gives_plain_actions_unless_it_varies():
    def counted(counts):
        return qfleet.simulation(lambda agent, seed: [agent.choose(x, 0) for x in counts])

    assert inspected(counted([3, 3])).spec.actions.count == 3
    assert inspected(counted([2, 3])).spec.candidates == "observation/options"
    with pytest.raises(qfleet.InputError, match=r"from 2 to 3.*candidates=options"):
        transitions(counted([2] * 300 + [3]), 300)
    with pytest.raises(qfleet.InputError, match="never called"):
        inspected(counted([]))


def test_an_episode_with_no_decision_counts_and_teaches_nothing():
    @qfleet.simulation
    def sometimes(agent, seed):
        agent.reward(5)
        if seed % 2:
            agent.reward(1 + agent.choose(2, 7))

    returns = qfleet.compare(lambda _: 1, "random", env=sometimes, episodes=4, seed=0)
    assert returns["contenders"][0]["returns"] == [5, 7, 5, 7]
    assert set(transitions(sometimes, 20)) == {(7, 1, 0, None)}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        in_full_only(pytest.param({"rule": best_trip})),
        in_full_only(pytest.param({"vectorization": "workers", "actors": 2})),
        in_full_only(pytest.param({"agent": "c51"})),
        in_full_only(pytest.param({"agent": "qr-dqn", "num_quantiles": 8})),
        in_full_only(LAUNCHPAD),
        in_full_only(RAY),
    ],
)
def test_decision_makers_learn_their_own_aims_through_a_resume(run_dir, settings):
    quick = {"steps": 2000, "samples_per_insert": 16, "batch_size": 64, "discount": 0.1}
    train_tiny(run_dir, couriers, **quick | settings)
    policy = qfleet.resume(run_dir, steps=4000).policy
    losses = [
        couriers(best_trip, seed, longest=30) - couriers(policy, seed, longest=30)
        for seed in range(5)
    ]
    assert np.mean(losses) < 0.5


def test_the_shop_as_an_environment_has_the_steps_of_its_simulation():
    ours, by_hand = dispatching(), ShopEnv()
    observation, _ = by_hand.reset(seed=3)
    assert ours.reset(seed=3)[0]["options"] == pytest.approx(observation["options"])
    returns, has_ended = np.zeros(2), False
    while not has_ended:
        action = atcs(observation)
        _, reward, has_ended, _, _ = ours.step(action)
        observation, other_reward, other_has_ended, _, _ = by_hand.step(action)
        returns += reward, other_reward
        assert has_ended == other_has_ended
    assert returns == pytest.approx([dispatching(atcs, seed=3)] * 2)
