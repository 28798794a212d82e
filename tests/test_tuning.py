"""`qfleet tune`."""

import shutil
import sys

import optuna
import pytest

import qfleet
from qfleet.cli import main
from qfleet.config import trust
from qfleet.config.config_file import read_config
from qfleet.runs.directory import RunDirectory
from tests.envs import quirky
from tests.runs.stored_runs import SEARCH
from tests.support import ROOT, TINY, flags, last_state, qfleet_command, same_arrays, summary_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FIXED = {"learning_rate": 0.01, "target_update_period": 10, "samples_per_insert": 8, "n_step": 1}
SETTINGS = quirky.QUICK | FIXED | {"env": f"{quirky.__name__}:Cue", "steps": 800, "epsilon": 0.5}
SETTINGS |= {"eval_every": 160, "discount": 0.9}
del SETTINGS["n_step"]


def study_in(folder):
    storage = optuna.storages.JournalStorage(
        optuna.storages.journal.JournalFileBackend(str(folder / "study.log"))
    )
    return optuna.load_study(study_name="qfleet", storage=storage)


def trials_in(folder):
    return study_in(folder).trials


@pytest.mark.full
def test_a_killed_search_goes_on_and_its_winner_trains(tmp_path, capsys):
    folder = tmp_path / "search"
    with qfleet_command(tmp_path, "tune", **SETTINGS, trials=7, run_dir=folder) as command:
        command.wait_until((folder / "trial-1/config.toml").exists)
    first = summary_of(folder / "trial-0")
    assert main(["tune", *flags(**SETTINGS, trials=7, run_dir=folder)]) == 0
    trials = trials_in(folder)
    assert len(trials) == 7
    assert summary_of(folder / "trial-0") == first
    assert {name for trial in trials for name in trial.params} == {"n_step"}
    for trial in trials:
        is_pruned = summary_of(folder / f"trial-{trial.number}")["env_steps"] < 800
        assert trial.state.name == ("PRUNED" if is_pruned else "COMPLETE")
    assert sorted(path.name for path in folder.glob("confirm-0/*")) == [
        "seed-1",
        "seed-2",
        "seed-3",
    ]
    assert "best.toml" in capsys.readouterr().out
    tuned = qfleet.train(folder / "best.toml", run_dir=tmp_path / "tuned").summary
    assert tuned["eval_return"] == 10
    assert main(["tune", *flags(**SETTINGS | {"steps": 900}, run_dir=folder)]) == 2
    assert "holds a search with steps=800" in capsys.readouterr().err


def test_the_winners_file_names_its_preset(tmp_path):
    given = TINY | {"steps": 128}
    best = qfleet.tune("cartpole", **given, trials=1, run_dir=tmp_path)
    assert tomllib.loads(best.read_text()).keys() == {"preset", *given}
    assert qfleet.train(best, dry_run=True) == qfleet.train("cartpole", **given, dry_run=True)


def test_a_search_may_start_from_a_config_that_marks_nothing(search, tmp_path):
    """Earlier releases wrote such files, and only the file names the environment."""
    folder = search[0].parent
    base = shutil.copy(folder / "trial-0/config.toml", tmp_path / "base.toml")
    trust.remember(read_config(base))
    given = {name: x for name, x in SEARCH.items() if name != "env"}
    best = qfleet.tune(base, **given, trials=1, run_dir=folder)
    expected = qfleet.train(base, checkpoint_replay=True, dry_run=True)  # Only trials do without.
    assert qfleet.train(best, dry_run=True) == expected


def test_nothing_left_to_search(tmp_path, capsys):
    assert main(["tune", *flags(**SETTINGS, n_step=1, run_dir=tmp_path)]) == 2
    assert "Leave some out" in capsys.readouterr().err


@pytest.fixture
def search(tmp_path):
    """A finished search's journal, and the command that goes on with it."""
    folder = shutil.copytree(ROOT / "tests/data/format-1/search", tmp_path / "search")
    return folder / "study.log", ["tune", *flags(**SEARCH, trials=1, run_dir=folder)]


def test_a_search_keeps_its_defaults_and_writes_only_what_trains_the_winner(search, capsys):
    journal, command = search
    folder = journal.parent
    journal.write_text(journal.read_text().replace('"adam_epsilon":1e-08', '"adam_epsilon":0.001'))
    study_in(folder).enqueue_trial({"learning_rate": 0.0015})
    for seed in RunDirectory(shutil.copytree(folder / "confirm-0", folder / "confirm-1")).seeds():
        seed.write_summary(seed.read_summary() | {"eval_return": 99})
    assert main([*command, "--trials", "2"]) == 0
    output = capsys.readouterr()
    assert "adam_epsilon=0.001" in output.err
    assert output.out.endswith(f"Trial 2 is best.\nTrain with: qfleet train {folder}/best.toml\n")

    best = tomllib.loads((folder / "best.toml").read_text())
    assert (best["learning_rate"], best["adam_epsilon"]) == (0.0015, 0.001)
    defaults = qfleet.train(**SEARCH, dry_run=True)
    assert SEARCH.keys() <= best.keys()
    assert all(best[name] != defaults[name] for name in best.keys() - SEARCH.keys())
    again = qfleet.train(folder / "best.toml", run_dir=folder.parent / "again")
    assert same_arrays(last_state(again.run_dir), last_state(folder / "trial-1"))

    assert main([*command, "--adam-epsilon", "0.5"]) == 2
    assert "holds a search with adam_epsilon=0.001" in capsys.readouterr().err


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_a_torn_last_line_of_the_journal_is_dropped(search, end):
    journal, command = search
    journal.write_bytes(journal.read_bytes()[:-30] + end)
    assert main(command) == 0
    [trial] = trials_in(journal.parent)
    assert trial.value == summary_of(journal.parent / "trial-0")["eval_return"]
    assert journal.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('{"op_code":4', "?", "study.log is damaged"),
        ('"param_name":"learning_rate"', '"param_name":"torso"', "trials of other settings"),
        ('"torso":null', '"torso":"os:abort"', "holds a search with torso=os:abort"),
        ('"env_kwargs":{}', '"env_kwargs":{"key":"a token"}', "env_kwargs={key=<hidden>}"),
    ],
)
def test_a_journal_that_is_not_this_searchs_is_refused(search, capsys, old, new, cause):
    journal, command = search
    journal.write_text(journal.read_text().replace(old, new))
    assert main(command) == 2
    assert cause in capsys.readouterr().err


def test_a_return_is_not_ranked_against_a_reward_per_step(search, capsys):
    journal, command = search
    run = RunDirectory(journal.parent / "confirm-0/seed-2")
    run.write_summary(run.read_summary() | {"eval_measure": "reward per step"})
    assert main(command) == 2
    assert "Set eval_max_steps" in capsys.readouterr().err
