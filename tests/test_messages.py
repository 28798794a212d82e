"""Tokens stay out of what qfleet prints and draws, and users' names stay text."""

import builtins
import datetime
import shutil
import stat
import subprocess
import sys
import traceback
import urllib.parse

import gymnasium
import pytest

from qfleet.cli import main
from qfleet.config.config_file import config_text, parse_value, read_config
from qfleet.config.layers import new_config
from qfleet.config.stored import restored_keywords, shown_setting
from qfleet.errors import RunError, notify, printable
from qfleet.runs.directory import write_config
from tests.support import ROOT, flags, train_tiny
from tests.toy_envs import Fork

TOKEN = "sk-4f9Qx27LmZ"
NEWER_PYTHON = pytest.mark.skipif(sys.version_info < (3, 11), reason="It has notes and groups.")


@pytest.fixture(autouse=True)
def no_earlier_secrets(monkeypatch):
    monkeypatch.setattr("qfleet.errors._stand_ins", {})


class Remote(Fork):
    def __init__(self, x, fails=None):
        self._url, self._fails = f"https://localhost/?key={x}", fails
        if fails == "file":
            open(f"/missing/{x}").close()
        if fails == "command":
            raise subprocess.CalledProcessError(1, ["simulate", x])
        if fails == "type":
            raise TypeError("No such level.")
        if fails == "url":
            raise OSError(f"401 for /?{urllib.parse.urlencode({'key': x})}")
        if fails == "exit":
            sys.exit(f"Denied: {x}")
        if fails == "note":
            error = ValueError("Denied.")
            error.add_note(f"It was {x}.")
            raise error
        if fails in ("member", "group"):
            text = f"Denied: {x}" if fails == "group" else "Denied."
            raise builtins.ExceptionGroup(text, [ValueError(x)])

    def step(self, action):
        if self._fails == "step":
            raise RuntimeError("No answer.") from ConnectionError(self._url)
        return super().step(action)


gymnasium.register("TestsRemote-v0", Remote)


@pytest.mark.parametrize(
    ("fails", "token"),
    [("file", TOKEN), ("command", TOKEN), ("step", TOKEN), ("type", TOKEN), ("type", "swordfish")],
)
def test_an_environments_error_does_not_repeat_a_token(run_dir, fails, token):
    with pytest.raises(Exception, match=r"env_kwargs\.x|hidden|No answer") as caught:
        train_tiny(run_dir, "TestsRemote-v0", env_kwargs={"x": token, "fails": fails})
    assert token not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("fails", "token", "kind"),
    [
        ("url", f"{TOKEN}/a+b=", OSError),
        ("file", f"{TOKEN}-bytes".encode(), OSError),
        ("exit", TOKEN, SystemExit),
        pytest.param("note", TOKEN, ValueError, marks=NEWER_PYTHON),
        pytest.param("member", TOKEN, Exception, marks=NEWER_PYTHON),
        pytest.param("group", TOKEN, RunError, marks=NEWER_PYTHON),
    ],
)
def test_nor_does_it_in_another_form(run_dir, fails, token, kind):
    with pytest.raises(kind) as caught:
        train_tiny(run_dir, Remote, env_kwargs={"x": token, "fails": fails})
    shown = "".join(traceback.format_exception(caught.value))
    assert TOKEN not in shown
    assert "<env_kwargs.x>" in shown


@pytest.mark.parametrize(
    "before",
    [
        ["train", "--env", "CartPole-v1"],
        ["train", "cartpole"],
        ["train", "cartpole", "--hidden-sizes", "8"],
        ["eval"],
    ],
)
def test_a_pair_in_the_wrong_place_is_not_repeated(capsys, before):
    assert main([*before, f"key={TOKEN * 3}"]) == 2
    message = capsys.readouterr().err
    assert "key=<hidden>" in message
    assert TOKEN[-6:] not in message


def test_a_pair_that_is_no_token_is_shown(capsys):
    assert main(["train", "steps=5000"]) == 2
    assert "'steps=5000'" in capsys.readouterr().err


def test_keywords_that_are_no_table_are_not_repeated(tmp_path, capsys):
    (tmp_path / "own.toml").write_text(f'env = "CartPole-v1"\nenv_kwargs = "x={TOKEN}"\n')
    assert main(["train", str(tmp_path / "own.toml")]) == 2
    message = capsys.readouterr().err
    assert "line 2: env_kwargs must be a table" in message
    assert TOKEN not in message


def test_only_the_owners_config_holds_a_token(tmp_path, capfd):
    runs = [tmp_path / "a", tmp_path / "b"]
    for run in runs:
        keywords = {"x": f"{TOKEN}-{run.name}"}
        train_tiny(run, f"{__name__}:Remote", env_kwargs=keywords, steps=120, progress=True)
    assert main(["compare", *map(str, runs)]) == 2
    assert main(["resume", str(runs[0]), *flags(steps=400, env_kwargs={"x": f"{TOKEN}-c"})]) == 0
    assert main(["plot", str(tmp_path), "--output", str(tmp_path / "curve.svg")]) == 0
    assert TOKEN not in "".join(capfd.readouterr())
    assert "env_kwargs.x as in b" in (tmp_path / "curve.svg").read_text()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    holders = {path for path in files if TOKEN.encode() in path.read_bytes()}
    assert holders == {run / "config.toml" for run in runs}
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}


@pytest.mark.parametrize("words", [[f"api-key={TOKEN}"], ["header=Bearer", TOKEN]])
def test_a_mistyped_keyword_is_not_repeated(capsys, words):
    assert main(["train", "cartpole", "--env-kwargs", *words]) == 2
    message = capsys.readouterr().err
    assert f"word {len(words)}" in message
    assert TOKEN not in message


def test_a_config_without_keywords_is_as_readable_as_any_file(tmp_path):
    write_config(tmp_path / "config.toml", config_text(new_config("cartpole", {})))
    (tmp_path / "any").touch()
    assert (tmp_path / "config.toml").stat().st_mode == (tmp_path / "any").stat().st_mode


def test_only_keywords_that_cannot_be_tokens_are_shown():
    keywords = {"mean": 6, "cap": 10**6, "wind": True, "a": "pass", "b": 482913, "c": {"d": ["e"]}}
    assert shown_setting("env_kwargs", keywords) == (
        "env_kwargs={mean=6, cap=1000000, wind=True, a=<hidden>, b=<hidden>, c=<hidden>}"
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2024-01-05", datetime.date(2024, 1, 5)),
        ("[08:30:00]", [datetime.time(8, 30)]),
        (
            "2024-01-05T08:30:00Z",
            datetime.datetime(2024, 1, 5, 8, 30, tzinfo=datetime.timezone.utc),
        ),
    ],
)
def test_a_date_among_the_keywords_is_stored(tmp_path, text, value):
    config = new_config("cartpole", {"env_kwargs": {"start": parse_value(text)}})
    write_config(tmp_path / "config.toml", config_text(config))
    stored = read_config(tmp_path / "config.toml")["env_kwargs"]
    assert restored_keywords(stored) == {"start": value}


def test_escapes_and_line_breaks_are_spelled(capsys):
    name, spelled = "a\x1b[2J\r\nb\x9b\u202e\udcff", r"a\x1b[2J\r\nb\x9b\u202e\udcff"
    assert main(["eval", name]) == 2
    notify(name, "one\x07\ntwo")
    error, *lines = capsys.readouterr().err.split("\n")
    assert spelled in error
    assert lines == [f"qfleet: {spelled}", r"one\x07", "two", ""]


def test_other_text_is_left_alone():
    text = "Größe 売上 می\u200cشود\u00a0€ C:\\runs"
    assert printable(text) == text


def test_a_runs_name_does_not_break_the_table(tmp_path, capsys):
    run = tmp_path / "a\x1b[31m\nb"
    shutil.copytree(ROOT / "tests/data/format-1/embedded", run)
    assert main(["compare", str(run), "random", "--episodes", "2"]) == 0
    head, first, second = capsys.readouterr().out.split("\n")[:3]
    assert r"a\x1b[31m\nb" in first
    assert second.startswith("random")
    assert head.index("Mean") == len(printable(run)) + 2
