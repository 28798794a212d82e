"""A head that the user wrote."""

import jax.numpy as jnp
import numpy as np
import pytest

import qfleet
from qfleet import losses
from qfleet.agents import Head, LossOutput
from qfleet.cli import main
from tests.agents.tasks import LIT
from tests.agents.test_family import learn, task
from tests.support import LAUNCHPAD, LOCAL, RAY, in_full_only, rows_of, train_tiny

pytestmark = pytest.mark.slow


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


class Wide(Average):
    def network(self, features):
        return self.layers(features, 3)


@pytest.mark.parametrize("pairing", [LOCAL, in_full_only(LAUNCHPAD), in_full_only(RAY)])
def test_it_trains_resumes_and_loads_though_no_file_can_name_it(run_dir, pairing):
    class Nameless(Average):
        pass

    learn(run_dir, task("Steady"), Nameless, discount=0.5, n_step=1, epsilon=1, **pairing)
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
        (Head, "subclass of qfleet.agents.Head or Agent with a loss"),
        (print, "subclass of qfleet.agents.Head or Agent with a loss"),
        (Summed, r"one number per item, \(16,\), not \(\)"),
        (Wide, r"gives shape \(2, 3\) for each observation, but there are 2 actions"),
    ],
)
def test_mistakes_in_it_are_named(run_dir, agent, message):
    with pytest.raises(qfleet.InputError, match=message):
        train_tiny(run_dir, agent=agent)


def test_a_metric_that_is_not_finite_is_left_out_and_the_run_goes_on(run_dir):
    class Undefined(Average):
        def loss(self, online, target, batch):
            loss, priority, metrics = super().loss(online, target, batch)
            return LossOutput(
                loss, priority, metrics | {"nan": loss * jnp.nan, "inf": loss + jnp.inf}
            )

    assert train_tiny(run_dir, agent=Undefined).summary["env_steps"] >= 600
    assert {"mine", "nan", "inf"} & set().union(*rows_of(run_dir)) == {"mine"}
