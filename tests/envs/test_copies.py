"""Copies of an environment: whether they are independent, and how many are open."""

import gymnasium
import pytest

import qfleet
from tests.envs import quirky
from tests.envs.quirky import QUICK, planned, train_cue
from tests.support import LAUNCHPAD, RAY, in_full_only, qfleet_command


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (quirky.same_object, "same object"),
        (lambda: gymnasium.wrappers.TimeLimit(quirky.same_object(), 5), "same object"),
        (lambda: gymnasium.vector.SyncVectorEnv([quirky.same_object] * 2), "same object"),
        (quirky.Facade, "share a simulator.*vectorization=subprocess.*max_copies"),
        (quirky.UnseededFacade, "share a simulator"),
    ],
)
def test_copies_that_are_one_simulator_are_refused(env, cause):
    with pytest.raises(qfleet.InputError, match=cause):
        planned(env)


@pytest.mark.parametrize(
    "env", [quirky.Cue, quirky.Unseeded, quirky.Alternating, quirky.GlobalRandom]
)
def test_independent_copies_are_not(env):
    assert planned(env).config.envs_per_actor == 16


def test_workers_try_their_copies_themselves():
    with pytest.raises(qfleet.InputError, match="share a simulator"):
        planned(quirky.Facade, vectorization="workers")


@pytest.mark.full
@pytest.mark.parametrize(
    "remedy", [{"max_copies": 1, "envs_per_actor": ...}, {"vectorization": "subprocess"}]
)
def test_each_remedy_for_a_shared_simulator_works(run_dir, remedy):
    assert train_cue(run_dir, "Facade", **remedy).summary["eval_return"] == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("licences", "settings"),
    [
        (1, {}),
        (5, {"actors": 2}),
        in_full_only(pytest.param(2, {"actors": 2})),
        in_full_only(pytest.param(1, {"vectorization": "workers"})),
        in_full_only(pytest.param(1, {"vectorization": "subprocess"})),
    ],
)
def test_no_more_than_max_copies_are_ever_open(tmp_path, licences, settings):
    keywords = {"folder": str(tmp_path), "licences": licences}
    settings = settings | {"max_copies": licences, "envs_per_actor": ...}
    result = train_cue(tmp_path / "run", "Licensed", env_kwargs=keywords, **settings)
    assert result.summary["eval_return"] == 10
    assert not (tmp_path / "refused").exists()


@pytest.mark.slow
@pytest.mark.parametrize("licences", [1, in_full_only(3)])
@pytest.mark.parametrize("pairing", [in_full_only(RAY), LAUNCHPAD])
def test_nor_in_a_fleet(tmp_path, pairing, licences):
    test_no_more_than_max_copies_are_ever_open(tmp_path, licences, pairing)


@pytest.mark.parametrize(("licences", "error"), [(1, qfleet.InputError), (3, qfleet.RunError)])
@pytest.mark.slow
def test_a_copy_too_many_names_the_setting(tmp_path, licences, error):
    with pytest.raises(error, match=r"licence is in use.*max_copies"):
        train_cue(
            tmp_path / "run", "Licensed", env_kwargs={"folder": str(tmp_path), "licences": licences}
        )


@pytest.mark.parametrize("settings", [{"actors": 3}, {"envs_per_actor": 3}])
def test_what_is_given_cannot_exceed_max_copies(settings):
    with pytest.raises(qfleet.InputError, match="max_copies=2 is too few"):
        planned(quirky.Cue, max_copies=2, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"vectorization": "subprocess"}, *map(in_full_only, [{}, {"vectorization": "workers"}])],
)
def test_global_generators_differ_by_process_and_follow_the_seed(tmp_path, settings):
    def draws(name, seed):
        log = tmp_path / f"{name}.txt"
        short = {"steps": 200, "seed": seed, "env_kwargs": {"log": str(log)}}
        train_cue(tmp_path / name, "GlobalRandom", **settings | short)
        return sorted(log.read_text().split())

    first = draws("a", 0)
    assert len(set(first)) == len(first) > 40
    assert draws("b", 0) == first
    assert not set(draws("c", 1)) & set(first)


@pytest.mark.full
@pytest.mark.parametrize("pairing", [RAY, LAUNCHPAD])
def test_so_do_those_of_actors(tmp_path, pairing):
    log = tmp_path / "log.txt"
    train_cue(tmp_path / "run", "GlobalRandom", env_kwargs={"log": str(log)}, actors=2, **pairing)
    assert len(set(draws := log.read_text().split())) == len(draws) > 200


@pytest.mark.full
def test_an_environment_may_compute_with_jax_in_subprocesses(run_dir):
    settings = {"vectorization": "subprocess", "envs_per_actor": 1, "eval_episodes": 1}
    assert train_cue(run_dir, "StepsInJax", **settings).summary["eval_return"] == 10


@pytest.mark.full
@pytest.mark.parametrize("vectorization", ["sync", "subprocess"])
def test_a_local_run_says_where_it_stalls_and_goes_on(tmp_path, vectorization):
    settings = QUICK | {"env": f"{quirky.__name__}:Stalls", "env_kwargs": {"until": "noticed"}}
    with qfleet_command(
        tmp_path, "train", **settings, step_timeout=1, vectorization=vectorization
    ) as command:
        command.wait_until(lambda: ", in pay" in command.output)
        (tmp_path / "noticed").touch()
        assert command.finish() == 0
        assert "has not answered for 1 s" in command.output
