"""An agent that the user wrote, with a state, extras and settings of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qfleet
from qfleet import losses
from qfleet.agents import Agent, Choice, LossOutput, setting
from qfleet.agents.assemble import with_own_settings
from qfleet.agents.registry import AGENTS, Recipe
from qfleet.cli import main
from qfleet.config.config_file import config_text
from qfleet.config.layers import new_config
from qfleet.runs.directory import RunDirectory
from tests.agents.fitting import algorithm_of, allowed_values, fit
from tests.agents.test_family import learn, task
from tests.agents.test_own_head import Average
from tests.support import (
    LAUNCHPAD,
    LOCAL,
    RAY,
    ROOT,
    TINY,
    flags,
    in_full_only,
    last_state,
    rows_of,
    toy,
    train_tiny,
)


@pytest.fixture
def ensemble(monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    monkeypatch.syspath_prepend(ROOT)
    return "own_ensemble:Ensemble"


class Counter(Agent):
    """Its state and extras count an episode's steps. Its loss compares them with what was shown."""

    unit: float = setting(1.0, "What a step adds.", above=0)
    sizes: tuple[int, ...] = setting((1,), "Unused.")
    is_loud: bool = setting(True, "Unused.")

    def initial_state(self, count, key):
        return {"steps": jnp.zeros(count, jnp.int32), "on": jnp.ones((count, 2), bool)}

    def act(self, online, observation, state, key):
        after = state | {"steps": state["steps"] + 1}
        return Choice(
            online(observation), state=after, extras={"so_far": state["steps"] * self.unit}
        )

    def loss(self, online, target, batch, key, step):
        error = abs(batch.extras["so_far"] - self.unit * batch.s_tm1["observation"][:, -1, -1])
        loss = losses.q_v_learning(online(batch.s_tm1), *batch[1:4], 0 * batch.r_t).loss
        metrics = {"error": error, "so_far": batch.extras["so_far"], "step": step}
        return LossOutput(loss, loss, metrics | {"draw": jax.random.uniform(key)})

    def after_update(self, params, key, step):
        params["head"]["advantage"]["b"] = jnp.full(2, step, jnp.float32)
        return params


class SequenceCounter(Counter):
    items = "sequences"

    def loss(self, online, target, batch, key, step):
        shown = batch.s["observation"][:, :, -1, -1]
        error = abs(batch.extras["so_far"] - self.unit * shown[:, self.settings.burn_in : -1])
        error = (error * batch.is_valid).max(axis=1)
        error += abs(batch.state["steps"] - shown[:, 0]) * (shown[:, 0] > 0)
        loss = online(batch.s).mean(axis=(1, 2)) ** 2
        return LossOutput(loss, loss, {"error": error, "so_far": batch.extras["so_far"]})


@pytest.mark.parametrize("pairing", [LOCAL, in_full_only(LAUNCHPAD), in_full_only(RAY)])
def test_the_example_trains_resumes_and_loads(run_dir, pairing, ensemble):
    result = learn(run_dir, task("Guarded"), ensemble, members=3, discount=0.5, **pairing)
    assert result.summary["eval_return"] == 3
    assert last_state(run_dir)["params/head/advantage/b"].shape == (3 * 3,)
    with pytest.raises(qfleet.InputError, match="members cannot change on resume"):
        qfleet.resume(run_dir, steps=3200, members=2)
    assert main(["resume", str(run_dir), "--steps", "3200", "--members", "3"]) == 0
    assert qfleet.load(run_dir, agent=ensemble)(1, [1, 1, 0]) == 1
    assert main(["export", str(run_dir), "--agent", ensemble]) == 0


@pytest.mark.parametrize("pairing", [in_full_only(LAUNCHPAD), in_full_only(RAY)])
def test_a_class_that_no_module_holds_takes_its_settings_to_other_processes(run_dir, pairing):
    class Nameless(Counter):
        shift: float = setting(0.0, "Added to what is logged.")

        def loss(self, *arguments):
            loss, priority, metrics = super().loss(*arguments)
            return LossOutput(loss, priority, {"error": metrics["error"] + self.shift})

    train_tiny(run_dir, toy("Counting"), agent=Nameless, shift=2, unit=3, **pairing)
    assert {row["error"] for row in rows_of(run_dir) if "error" in row} == {2}


@pytest.mark.full
def test_the_example_runs_compiled(run_dir, ensemble):
    pytest.importorskip("flashbax")
    result = learn(run_dir, "tests.launch.jax_envs:Doors", ensemble, launch="compiled")
    assert result.summary["eval_return"] == 1


@pytest.mark.parametrize("agent", [Counter, SequenceCounter])
@pytest.mark.parametrize("launch", ["local", in_full_only("compiled")])
def test_state_begins_with_each_episode_and_extras_reach_the_loss(run_dir, agent, launch):
    if launch == "compiled":
        pytest.importorskip("flashbax")
    env = toy("Counting") if launch == "local" else "tests.launch.jax_envs:Ladder"
    short = {"sequence_length": 6, "burn_in": 2, "batch_size": 4}
    summary = train_tiny(run_dir, env, agent=agent, unit=0.5, launch=launch, **short).summary
    rows = [row for row in rows_of(run_dir) if "error" in row]
    assert {row["error"] for row in rows} == {0}
    assert max(row["so_far"] for row in rows) > 0.25
    assert last_state(run_dir)["params/head/advantage/b"].tolist() == [summary["learner_steps"]] * 2
    if agent is Counter:
        assert len({row["draw"] for row in rows}) == len({row["step"] for row in rows}) > 3


def test_its_settings_come_from_flags_and_files(run_dir, tmp_path):
    given = flags(**TINY, env=toy("Counting"), agent=f"{__name__}:Counter", sizes=(2, 3))
    assert main(["train", *given, "--unit=2", "--no-is-loud", "--run-dir", str(run_dir)]) == 0
    again = tmp_path / "again"
    assert main(["train", str(run_dir / "config.toml"), "--is-loud", "--run-dir", str(again)]) == 0
    for folder, switch in ((run_dir, False), (again, True)):
        stored = RunDirectory(folder).read_config()
        assert (stored["unit"], list(stored["sizes"]), stored["is_loud"]) == (2, [2, 3], switch)
    for flag in ("--command", "--unti"):
        assert main(["resume", str(run_dir), "--steps", "700", flag, "1"]) == 2
    assert main(["plot", str(run_dir), str(again)]) == 0
    qfleet.train(run_dir / "config.toml", agent="dqn", run_dir=tmp_path / "plain")
    assert "\nunit =" not in (tmp_path / "plain/config.toml").read_text()


def test_a_head_may_declare_a_setting_and_read_a_built_in_agents(run_dir):
    class Tuned(Average):
        sharpness: float = setting(1.0, "Logged.")

        def mine(self):
            return self.sharpness + self.settings.kappa

        def loss(self, online, target, batch):
            return (
                super()
                .loss(online, target, batch)
                ._replace(metrics={"mine": jnp.array(self.mine())})
            )

    train_tiny(run_dir, agent=Tuned, sharpness=4, kappa=0.5)
    assert {row["mine"] for row in rows_of(run_dir) if "mine" in row} == {4.5}


def test_a_policy_does_without_the_networks_that_only_train(run_dir):
    class Predicting(Agent):
        training_only = ("predictor",)

        def act(self, online, observation, state, key):
            if key is not None:
                online.separate("predictor")(observation)
            return super().act(online, observation, state, key)

    fitted = fit(Predicting)
    assert "predictor" in fitted.params
    fitted.params.pop("predictor")
    values = allowed_values(fitted.policy(run_dir, agent=Predicting))
    np.testing.assert_allclose(values, [[2, 1]] * 3, atol=0.1)


class Clashing(Counter):
    n_step: int = setting(1, "Taken.")


class Forgetful(Counter):
    def act(self, online, observation, state, key):
        return Choice(online(observation))


class Keyed(Counter):
    def initial_state(self, count, key):
        return jax.random.split(jax.random.key(0), count)


class Lossless(Agent):
    items = "sequences"


class StatefulHead(Average):
    initial_state = Counter.initial_state


class Listed(Counter):
    names: list = setting([], "Of no kind that a file can check.")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"unit": 0}, "unit must be above 0"),
        ({"unit": "many"}, "unit must be a number"),
        ({"unti": 2}, "Did you mean 'unit'"),
        ({"kappa": 2}, "Unknown setting 'kappa'"),
        ({"memory": "gru"}, "memory is for heads"),
        ({"agent": "dqn", "unit": 2}, "Unknown setting 'unit'"),
        ({"agent": Clashing}, "Clashing declares n_step"),
        ({"agent": Forgetful}, "shaped like that of `initial_state`"),
        ({"agent": Keyed}, "no random keys"),
        ({"agent": Listed}, "A setting cannot be"),
        ({"agent": Lossless}, "takes sequences, so it needs a loss"),
        ({"agent": StatefulHead, "memory": "gru"}, "StatefulHead keeps its own state"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(run_dir, settings, message):
    with pytest.raises(qfleet.InputError, match=message):
        train_tiny(run_dir, **{"agent": Counter} | settings)
    assert not run_dir.exists()


def test_the_config_of_a_dqn_run_serves_an_agent_of_ones_own(tmp_path, ensemble):
    (path := tmp_path / "dqn.toml").write_text(config_text(new_config("cartpole", {})))
    assert "hl_gauss" not in with_own_settings(new_config(path, {"agent": ensemble})).own


def test_a_built_in_agent_reads_the_settings_of_its_recipe_and_declares_none_itself(monkeypatch):
    _, algorithm = algorithm_of("qr-dqn", kappa=0.25, normalize_rewards=False)
    assert algorithm.agent.agent.kappa == 0.25
    monkeypatch.setitem(AGENTS, "counter", Recipe("", f"{__name__}:Counter"))
    with pytest.raises(qfleet.InputError, match=r"Counter declares is_loud, .*registry\.py"):
        algorithm_of("counter")
