"""A head that the user wrote."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qfleet
from qfleet import losses
from qfleet.agents import Agent, Head, LossOutput
from qfleet.cli import main
from tests.agents.fitting import Fit, algorithm_of, allowed_values, batch_for, drawn_params, fit
from tests.agents.tasks import LIT
from tests.agents.test_family import learn, task
from tests.agents.tiny_tasks import Prices
from tests.support import rows_of, train_tiny


class Average(Head):
    """Learns the values of random play."""

    def loss(self, online, target, batch):
        v_t = self.values(target(batch.s_t)).mean(axis=-1)
        loss, error = losses.q_v_learning(
            online(batch.s_tm1), batch.a_tm1, batch.r_t, batch.discount_t, v_t, **self.td_options
        )
        return LossOutput(loss, jnp.abs(error), {"mine": v_t})


class Summed(Average):
    def loss(self, online, target, batch):
        output = super().loss(online, target, batch)
        return output._replace(loss=output.loss.sum())


class Bare(Average):
    def loss(self, online, target, batch):
        return super().loss(online, target, batch).loss.mean()


class Wide(Average):
    def network(self, features):
        return self.layers(features, 3)


class OnlyANetwork(Head):
    def network(self, features):
        return hk.nets.MLP([32, self.action_spec.count])(features)


class TwoHalves(Head):
    """Its outputs are not its values."""

    def network(self, features):
        return {"first": self.layers(features, 1), "second": self.layers(features, 1, "second_")}

    def values(self, outputs):
        return (outputs["first"] + outputs["second"])[..., 0]


def test_a_head_with_only_a_network_learns_rewards_in_millions_with_nothing_set(run_dir):
    result = qfleet.train(
        env=Prices,
        env_kwargs={"unit": 1000},
        agent=OnlyANetwork,
        steps=12_000,
        run_dir=run_dir,
        progress=False,
        eval_every=0,
    )
    assert result.config.normalize_rewards
    policy, env = qfleet.load(run_dir, agent=OnlyANetwork, last=True), Prices(1000)
    observation, _ = env.reset(seed=0)
    for _ in range(4):
        values = policy.q_values(observation)
        assert values.argmax() == env.best_action()
        observation, *_ = env.step(env.best_action())
    assert values.max() == pytest.approx(5e6, rel=0.2)  # The last step's, in the reward's units.


@pytest.mark.parametrize("double", [True, False])
def test_the_default_loss_is_dqns(double):
    outputs = []
    for agent in ("dqn", Head, Agent):
        _, algorithm = algorithm_of(agent, double=double, value_rescale=True)
        params, target = drawn_params(algorithm, 0), drawn_params(algorithm, 1)
        outputs.append(
            str(
                jax.make_jaxpr(algorithm.loss)(
                    params, target, batch_for(algorithm), jax.random.key(0), 0
                )
            )
        )
    assert len(set(outputs)) == 1


def test_the_default_loss_learns_whatever_the_head_calls_its_values(run_dir):
    policy = fit(TwoHalves, pays=1e6, value_rescale=True).policy(run_dir, agent=TwoHalves)
    np.testing.assert_allclose(allowed_values(policy), [[2e6, 1e6]] * 3, rtol=0.05)


def test_a_loaded_policy_has_the_settings_that_it_was_trained_with(run_dir):
    class Reading(Head):
        """Reads settings that the class which trained never did."""

        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.size = self.settings.min_replay_size

        def values(self, outputs):
            return 0 * outputs + jnp.array([self.size, self.settings.discount, self.settings.kappa])

    sizes = {"min_replay_size": 200_000, "max_replay_size": 200_000}
    config, algorithm = algorithm_of(Head, discount=0.25, kappa=3, normalize_rewards=False, **sizes)
    policy = Fit(config, algorithm, {}, drawn_params(algorithm, 0)).policy(run_dir, agent=Reading)
    assert policy.q_values(0, "all").tolist() == [200_000, 0.25, 3]


def test_a_head_with_only_a_network_learns_under_masks(run_dir):
    policy = fit(OnlyANetwork).policy(run_dir, agent=OnlyANetwork)
    np.testing.assert_allclose(allowed_values(policy), [[2, 1]] * 3, atol=0.1)


def test_it_trains_resumes_and_loads_though_no_file_can_name_it(run_dir):
    class Nameless(Average):
        pass

    learn(run_dir, task("Steady"), Nameless, discount=0.5, n_step=1, epsilon=1)
    assert any("mine" in row for row in rows_of(run_dir))
    for reopen in (qfleet.load, lambda path: qfleet.resume(path, steps=4000)):
        with pytest.raises(qfleet.InputError, match="agent=MyHead"):
            reopen(run_dir)
    qfleet.resume(run_dir, steps=3500, agent=Nameless)
    values = qfleet.load(run_dir, agent=Nameless, last=True).q_values(LIT)
    np.testing.assert_allclose(values, [0.5, 1.5], atol=0.02)
    for command in ("eval", "export"):
        assert main([command, str(run_dir), "--agent", f"{__name__}:Average"]) == 0


def test_a_policy_file_never_gets_its_head_imported(run_dir, tmp_path):
    train_tiny(run_dir, agent=f"{__name__}:Average", learning_rate=0.125)
    assert main(["eval", str(run_dir)]) == 0  # This one reads config.toml, which may name code.
    assert main(["export", str(run_dir)]) == 2
    with pytest.raises(qfleet.InputError, match="Give that head as agent"):
        train_tiny(tmp_path / "next", init_from=run_dir)
    train_tiny(tmp_path / "next", init_from=run_dir, agent=Average)
    assert "learning_rate = 0.125" not in (tmp_path / "next/config.toml").read_text()


def test_value_rescale_is_refused_unless_the_head_asks_for_it(run_dir):
    with pytest.raises(qfleet.InputError, match="rescales = True"):
        train_tiny(run_dir, agent=Average, value_rescale=True)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (print, "subclass of qfleet.agents.Head or Agent, not the function print"),
        (Summed, r"one number per item, \(16,\), not \(\)"),
        (Bare, r"must return LossOutput\(loss, priority\)"),
        (Wide, r"gives shape \(2, 3\) for each observation, but there are 2 actions"),
    ],
)
def test_mistakes_in_it_are_named(run_dir, agent, message):
    with pytest.raises(qfleet.InputError, match=message):
        train_tiny(run_dir, agent=agent)


@pytest.mark.parametrize(
    ("base", "name", "helper", "message"),
    [
        (Head, "act", lambda self, q: q, r"calls as act\(online, observation, state, key\)"),
        (Head, "after_update", lambda self, old, new, rate: new, "Give it those parameters"),
        (Agent, "scores_at", lambda self, q, level, key: q, r"Mine.scores_at .* or rename it"),
        (Agent, "follow_metrics", True, "has the name of a hook"),
        (Head, "items", lambda self: [], "whose default is 'transitions'"),
        (Agent, "training_only", "predictor", r"whose default is \(\)"),
    ],
)
def test_a_helper_with_the_name_of_a_hook_is_refused(base, name, helper, message):
    with pytest.raises(qfleet.InputError, match=message):
        algorithm_of(type("Mine", (base,), {name: helper}))


@pytest.mark.parametrize(
    ("base", "name", "hook"),
    [
        (Agent, "after_update", lambda self, weights, rng, time: weights),
        (Head, "after_update", lambda self, params, _key, _step: params),
        (Head, "scores_at", lambda self, *arguments: None),
    ],
)
def test_a_hook_is_not(base, name, hook):
    assert algorithm_of(type("Mine", (base,), {name: hook}))[1].param_shapes()


def test_a_metric_that_is_not_finite_is_left_out_and_the_run_goes_on(run_dir):
    class Undefined(Average):
        def loss(self, online, target, batch):
            loss, priority, metrics = super().loss(online, target, batch)
            return LossOutput(
                loss, priority, metrics | {"nan": loss * jnp.nan, "inf": loss + jnp.inf}
            )

    assert train_tiny(run_dir, agent=Undefined).summary["env_steps"] >= 600
    assert {"mine", "nan", "inf"} & set().union(*rows_of(run_dir)) == {"mine"}
