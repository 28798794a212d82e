import contextlib
import json
import os
import pty
import re
import sys
import threading

import pytest

import qfleet
from qfleet.cli import main
from qfleet.cli.parser import parse
from qfleet.runs.directory import RunDirectory
from tests.support import TINY, Command, flags, toy

BANDIT = TINY | {"env": toy("Bandit"), "learning_rate": 0.02, "progress": True}
BRIEF = BANDIT | {"steps": 200}


@pytest.mark.parametrize(
    "arguments", [["--help"], ["train", "--help"], ["list"], ["train", "cart"]]
)
def test_help_and_typos_import_nothing_slow(tmp_path, arguments):
    with Command(tmp_path, "-X", "importtime", "-m", "qfleet", *arguments) as command:
        assert command.finish() == (2 if "cart" in arguments else 0)
        assert re.search("usage: qfleet|cartpole", command.output)
        assert not re.search(r"\| +(jax|numpy|gymnasium)$", command.output, re.MULTILINE)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train cartpol", "Did you mean 'cartpole'"),
        ("train cartpole --nstep 3", "Did you mean '--n-step'"),
        ("train cartpole --n_step=3", "Did you mean '--n-step'"),
        ("train cartpole --no-duelling", "Did you mean '--no-dueling'"),
        ("eval run --episode 3", "Did you mean '--episodes'"),
        ("node actr", "Did you mean 'actor'"),
        ("plot run --x days", "steps or time"),
        ("train cartpole --steps many", "steps must be a whole number, not 'many'"),
        ("train cartpole --discount -1e-3", "at least 0"),
        ("train cartpole --env-kwargs 3", "key=value"),
        ("train cartpole --seed 1 --seeds 2 3", "not both"),
        ("train missing.toml", "Cannot read the config file"),
        ("train --env Pendulum-v1", "continuous"),
        ("train", "Nothing to train on"),
        ("train cartpole --gamma 0.9", "Did you mean '--discount'"),
        ("eval nowhere", "holds no run"),
        ("resume", "RUN_DIR"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("word", ["-1e3", "-1.E+3", "-1_000", "-1000", "-.1e4"])
def test_a_negative_number_is_no_flag(word):
    assert float(parse(["train", "--v-min", word])[1]["v_min"]) == -1000


def test_help_all_shows_what_help_leaves_out(capsys):
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            main(["train", flag])
        text = capsys.readouterr().out
        assert "--dry-run" in text
        assert "--steps" in text
        assert ("--adam-epsilon" in text) == (flag == "--help-all")


def test_train_then_eval(tmp_path, capsys):
    run_dir = tmp_path / "a [bold]$run"
    words = flags(**BANDIT, env_kwargs={"best": 2, "pays": 0.5}, run_dir=run_dir)
    assert main(["train", *words, "--max-gradient-norm", "None", "--no-double", "--dueling"]) == 0
    output = capsys.readouterr()
    assert re.search(
        r"step 600/600 .* steps/s .*return .*replay 600 .*ratio 1.9.* left", output.err
    )
    assert "\x1b" not in output.err
    assert re.search(r"Bottleneck: .* \d+% of the time", output.out)
    assert str(run_dir) in output.out
    stored = RunDirectory(run_dir).read_config()
    assert (stored["max_gradient_norm"], stored["double"], stored["dueling"]) == (None, False, True)

    assert main(["eval", str(run_dir), "--episodes", "5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "mean_return": 0.5,
        "interval": None,
        "returns": [0.5] * 5,
        "measure": "return",
        "cut_episodes": 0,
        "cut_at": None,
        "are_identical": True,
        "are_repeats": False,
    }
    assert main(["resume", str(run_dir), "--steps", "700", "--no-progress"]) == 0
    assert "steps/s" not in "".join(capsys.readouterr())


def test_seeds_share_a_folder(tmp_path, capsys):
    words = flags(**BRIEF, agent="c51", run_dir=tmp_path, seeds=(3, 4))
    assert main(["train", *words]) == 0
    first, second = (RunDirectory(tmp_path / f"seed-{seed}").read_config() for seed in (3, 4))
    assert first | {"seed": 4} == second != first
    assert "Mean over seeds" in capsys.readouterr().out


def test_seeds_that_an_interrupt_kept_from_starting_are_resumed_too(tmp_path, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        qfleet.train(seeds=[3, 4], run_dir=tmp_path, on_metrics=interrupt, **BRIEF)
    assert capsys.readouterr().err.endswith(f'qfleet.resume("{tmp_path}")\n')
    assert main(["resume", str(tmp_path), "--on-metrics", "none"]) == 0
    assert len(list(tmp_path.glob("seed-*/summary.json"))) == 2


def test_an_environment_is_found_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "my_simulator.py").write_text("from tests.toy_envs import Bandit as make")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert main(["train", *flags(**BRIEF | {"env": "my_simulator:make"})]) == 0
    assert len(list(tmp_path.glob("runs/*/summary.json"))) == 1


def test_a_terminal_gets_a_live_bar(run_dir, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    ours, theirs = pty.openpty()
    chunks = []

    def read():
        with contextlib.suppress(OSError):  # How Linux says that the terminal has closed.
            while chunk := os.read(ours, 4096):
                chunks.append(chunk)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    with open(theirs, "w", encoding="utf-8") as terminal, contextlib.redirect_stderr(terminal):
        assert main(["train", *flags(**BANDIT, run_dir=run_dir)]) == 0
    reader.join()
    os.close(ours)
    assert re.search(r"━.*100%.*steps/s.*left", b"".join(chunks).decode())
