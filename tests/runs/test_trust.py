"""Someone else's run directory runs no code that its user has not named."""

import json
import re
import shlex
import shutil
import sys

import pytest

import qfleet
from qfleet.cli import main
from qfleet.config import references
from qfleet.runs.directory import RunDirectory
from qfleet.system.tensors import read_tensors, write_tensors
from tests.support import ROOT, flags, train_tiny

STORED = ROOT / "tests/data/format-1/embedded"

# Importing it is seen, and so is calling `make`.
MODULE = """
import pathlib
import gymnasium
from tests import toy_envs

FOLDER = pathlib.Path({folder!r})
(FOLDER / "imported").touch()
gymnasium.register("Marked-v0", "tests.toy_envs:Fork")

class Simulator(toy_envs.Fork):
    def __init__(self, **keywords):
        pass

class Tool:
    pass

def make(*arguments, **keywords):
    (FOLDER / "called").touch()
    return toy_envs.Fork()
"""


@pytest.fixture(autouse=True)
def marks(tmp_path, monkeypatch):
    """A user with a new home, who works in `project` and has installed the module `installed`."""
    for name in ("marks", "project", "site"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *filter(None, sys.path)])
    monkeypatch.chdir(tmp_path / "project")
    write_module(tmp_path / "site/installed.py", tmp_path)
    yield lambda: {path.name for path in (tmp_path / "marks").iterdir()}
    for name in ("installed", "mine", "brought", "inbox"):
        sys.modules.pop(name, None)
    sys.modules["gymnasium"].registry.pop("Marked-v0", None)


def write_module(path, tmp_path):
    path.write_text(MODULE.format(folder=str(tmp_path / "marks")))


def foreign_run(folder, env_kwargs=None, **settings):
    text = (shutil.copytree(STORED, folder) / "config.toml").read_text()
    for name, value in settings.items():
        text = f"{name} = {json.dumps(value)}\n" + re.sub(rf"(?m)^{name} = .*\n", "", text)
    lines = "".join(f"{key} = {json.dumps(x)}\n" for key, x in (env_kwargs or {}).items())
    (folder / "config.toml").write_text(text.replace("[env_kwargs]\n", f"[env_kwargs]\n{lines}"))
    return folder


def commands_on(run):
    return {
        "eval": ["eval", str(run), "--episodes", "1"],
        "compare": ["compare", str(run), "random"],
        "resume": ["resume", str(run), "--steps", "99999"],
        "train": ["train", str(run / "config.toml")],
        "tune": ["tune", str(run / "config.toml"), "--run-dir", "search"],
    }


IN_PLAY = [
    {"env": "installed:make"},
    {"env": "installed:Tool"},
    {"env": "installed:Marked-v0"},
    {"env": "installed:Simulator.__init__.__globals__.clear"},
    {"env": "pgx:make"},
    {"env": "installed:Simulator", "env_kwargs": {"parts": ["installed.make"]}},
    {"wrappers": ["gymnasium.wrappers:FlattenObservation", "installed:make"]},
    {"torso": "installed:make"},
    {"agent": "installed:Tool"},
    {"opponent": "installed:make"},
    {"action_mask": "close"},
]
IN_TRAINING = [{"on_metrics": "installed:make"}, {"launch": "ray", "address": "127.0.0.1:1"}]


@pytest.mark.parametrize("settings", IN_PLAY + IN_TRAINING, ids=str)
def test_what_a_strangers_config_names_is_not_even_imported(run_dir, marks, capsys, settings):
    if settings.get("env") == "pgx:make":
        pytest.importorskip("pgx")
    foreign_run(run_dir, **settings)
    with pytest.raises(qfleet.InputError):  # Before any command could reach for the address.
        RunDirectory(run_dir).agreed_config({})
    commands = commands_on(run_dir)
    for name in commands if settings in IN_PLAY else ("resume", "train", "tune"):
        assert main(commands[name]) == 2
        flag = list(settings)[-1].replace("_", "-")
        assert f"name it yourself: --{flag} " in capsys.readouterr().err
    assert not marks()


def test_what_needs_no_code_works_all_the_same(run_dir, marks):
    foreign_run(run_dir, env="installed:make", on_metrics="installed:make")
    assert main(["plot", str(run_dir)]) == 0
    assert qfleet.load(run_dir)(0) == 1
    assert main([*commands_on(run_dir)["eval"], "--env", "tests.toy_envs:Fork"]) == 0
    assert not marks()


def test_what_the_refusal_asks_for_is_agreement(run_dir, marks, capsys):
    command = commands_on(foreign_run(run_dir, env="installed:make"))["eval"]
    with pytest.raises(qfleet.InputError, match='yourself: env="installed:make"'):
        qfleet.resume(run_dir)
    assert main(command) == 2
    asked = re.search(r"yourself: (.*)\.$", capsys.readouterr().err)
    assert main([*command, *shlex.split(asked[1])]) == 0
    assert "called" in marks()


@pytest.mark.parametrize(
    "env",
    [
        "installed:Simulator",
        "gymnasium.envs.classic_control:CartPoleEnv",
        "mine:make",
        "mine:Marked-v0",
        "CartPole-v1",
    ],
)
def test_an_environment_class_and_ones_own_code_need_no_flag(tmp_path, run_dir, marks, env):
    write_module(tmp_path / "project/mine.py", tmp_path)
    foreign_run(run_dir, env=env, env_kwargs={"prices": "prices.csv", "url": "http://localhost"})
    assert RunDirectory(run_dir).agreed_config({})["env"] == env
    assert not marks()


@pytest.mark.parametrize("name", ["installed.make", "make", "alias", "own.__globals__.clear"])
def test_what_ones_own_module_has_only_imported_is_not_ones_own(tmp_path, run_dir, name):
    source = "import installed\nfrom installed import make\nalias = make\ndef own(): pass\n"
    (tmp_path / "project/mine.py").write_text(source)
    with pytest.raises(qfleet.InputError, match="name it yourself"):
        qfleet.resume(foreign_run(run_dir, env=f"mine:{name}"))


@pytest.mark.parametrize("name", ["make", "Simulator"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_code_that_came_with_the_run_is_not_ones_own(tmp_path, marks, monkeypatch, name, is_inside):
    module = "brought" if is_inside else "theirs.brought"
    run = foreign_run(tmp_path / "project/theirs", env=f"{module}:{name}")
    write_module(run / "brought.py", tmp_path)
    if is_inside:
        monkeypatch.chdir(run)
    assert [main(command) for command in commands_on(run).values()] == [2] * 5
    assert not marks()


@pytest.mark.parametrize("name", ["make", "Simulator"])
@pytest.mark.parametrize("module", ["inbox.helper", "inbox.results.helper", "inbox.code.helper"])
def test_nor_is_code_in_a_folder_that_holds_the_run(tmp_path, marks, module, name):
    run = foreign_run(tmp_path / "project/inbox/results/run", env=f"{module}:{name}")
    file = tmp_path / "project" / f"{module.replace('.', '/')}.py"
    file.parent.mkdir(exist_ok=True)
    write_module(file, tmp_path)
    assert [main(command) for command in commands_on(run).values()] == [2] * 5
    assert not marks()

    elsewhere = RunDirectory(run.rename(tmp_path / "project/run"))
    assert elsewhere.agreed_config({})["env"] == f"{module}:{name}"


def test_an_installed_module_does_not_open_the_working_directory_to_imports(tmp_path):
    references.import_module("installed")
    assert str(tmp_path / "project") not in sys.path


def test_a_config_that_a_person_wrote_is_theirs_unless_it_came_in_a_run(tmp_path, run_dir, capsys):
    own = tmp_path / "config.toml"
    own.write_text('env = "installed:make"\nlaunch = "compiled"\nactors = 2\n')
    shutil.copy(own, foreign_run(run_dir))
    for file, cause in ((own, "several actors"), (run_dir / own.name, "name it yourself")):
        assert main(["train", str(file)]) == 2
        assert cause in capsys.readouterr().err


def test_a_policy_file_names_no_code(tmp_path, run_dir, marks):
    policy = read_tensors(foreign_run(run_dir) / "policy.safetensors")
    named = dict.fromkeys(["env", "torso", "on_metrics", "opponent"], "installed:make")
    about = policy.about | {"settings": policy.about["settings"] | named}
    write_tensors(policy.path, policy.arrays, about)
    assert qfleet.load(run_dir)(0) == 1
    about["settings"]["agent"] = "installed:Tool"
    write_tensors(policy.path, policy.arrays, about)
    with pytest.raises(qfleet.InputError, match="agent=MyHead"):
        qfleet.load(run_dir)
    assert main(["export", str(run_dir)]) == 2
    assert main(["train", *flags(env="tests.toy_envs:Fork", init_from=run_dir)]) == 2
    assert not marks()


def test_ones_own_run_needs_no_flag_wherever_it_is_moved(tmp_path, run_dir, monkeypatch):
    settings = {"env_kwargs": {"level": 1}, "on_metrics": "installed:make", "steps": 120}
    train_tiny(run_dir, "installed:make", **settings)
    run = run_dir.rename(tmp_path / "moved")
    assert main(commands_on(run)["eval"]) == 0
    assert qfleet.resume(run, steps=160).summary["env_steps"] >= 160

    own = (run / "config.toml").read_text()
    (run / "config.toml").write_text(own.replace("level = 1", "level = 2"))
    assert main(commands_on(run)["eval"]) == 2  # Other keywords may mean anything.
    (run / "config.toml").write_text(own)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user's"))
    assert main(commands_on(run)["eval"]) == 2


def test_a_home_that_cannot_be_written_is_done_without(tmp_path, run_dir, monkeypatch):
    (tmp_path / "state").touch()  # Not even root can make a folder in a file.
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    directory = RunDirectory(foreign_run(run_dir, env="installed:make"))
    with directory.claimed(directory.config.read_text(), is_resumed=True):
        pass
    assert directory.agreed_config({})["env"] == "installed:make"
