"""Closed terminals, absurd sizes, long histories, and files that go wrong."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys

import pytest

import qfleet
from qfleet.cli import main
from qfleet.runs import metrics
from qfleet.runs.checkpoints import Counters, newest_checkpoint
from qfleet.runs.directory import RunDirectory
from tests.support import (
    ROOT,
    TINY,
    Command,
    checkpoints_of,
    flags,
    rows_of,
    summary_of,
)

ENDLESS = TINY | {"env": "CartPole-v1", "steps": 10**9, "checkpoint_every": 0}
CAPPED = ["prlimit", f"--data={2**31}"] if shutil.which("prlimit") else []


@contextlib.contextmanager
def handled_by(kind, handler):
    usual = signal.signal(kind, handler)
    try:
        yield
    finally:
        signal.signal(kind, usual)


@pytest.mark.parametrize("kind", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_that_would_be_fatal_brings_a_checkpoint(copy, kind):
    def send(row):
        assert signal.getsignal(kind) is not signal.SIG_DFL  # Or it would end the tests.
        signal.raise_signal(kind)

    with handled_by(kind, signal.SIG_DFL), pytest.raises(KeyboardInterrupt):
        qfleet.resume(copy, steps=2000, on_metrics=send)
    saved = Counters.of(newest_checkpoint(RunDirectory(copy))).env_steps
    assert 600 < saved == rows_of(copy)[-1]["env_steps"] < 2000


def test_nohup_is_honoured(copy):
    with handled_by(signal.SIGHUP, signal.SIG_IGN):
        result = qfleet.resume(
            copy, steps=630, on_metrics=lambda row: signal.raise_signal(signal.SIGHUP)
        )
    assert result.summary["env_steps"] == 630


def test_training_outlives_the_reader_of_its_output(run_dir):
    settings = ENDLESS | {"steps": 600, "progress": True, "on_metrics": "builtins:print"}
    command = [sys.executable, "-m", "qfleet", "train", *flags(**settings, run_dir=run_dir)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=ROOT
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait() == 0
    assert summary_of(run_dir)["env_steps"] >= 600


SIZES = "hidden_sizes frame_stack n_step envs_per_actor block_steps num_atoms batch_size actors "
SIZES += "action_bins updates_per_call prefetch_size num_quantiles cosines memory_size"


@pytest.mark.parametrize("name", SIZES.split())
def test_every_size_has_a_limit(capsys, name):
    assert main(["train", "cartpole", *flags(**{name: "1e7"})]) == 2
    assert f"{name} must be at most" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps = 1e30", "at most"),
        ("env_kwargs = " + "[" * 5000 + "]" * 5000, "nested"),
        ("env_kwargs" + ".a" * 900 + " = 1", "nested"),
        ("seed" + ".a" * 900 + " = 1", "whole number"),
        ("steps = " + "9" * 5000, "digits"),
    ],
    ids=range(5),
)
def test_an_absurd_file(tmp_path, capsys, text, cause):
    (tmp_path / "a.toml").write_text(f'env = "CartPole-v1"\n{text}\n')
    assert main(["train", str(tmp_path / "a.toml")]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.skipif(not CAPPED, reason="needs prlimit")
def test_sizes_within_their_limits_but_beyond_the_memory(tmp_path):
    cases = {
        "the network": {"hidden_sizes": (20_000, 20_000)},
        "an update": {"batch_size": 10**6},
        "a block": {"block_steps": 10**6, "steps": 10**9},
        "the environments": {"envs_per_actor": 10**5, "actors": 100},
    }
    script = (
        "import sys; from qfleet.cli import main; print([main(x.split()) for x in sys.argv[1:]])"
    )
    commands = [" ".join(["train --env CartPole-v1", *flags(**each)]) for each in cases.values()]
    with Command(tmp_path, "-c", script, *commands, prefix=CAPPED) as command:
        command.finish()
        assert re.findall(r"Most of it is for ([\w ]+)", command.output) == list(cases), (
            command.output
        )
        assert "[2, 2, 2, 2]" in command.output
    assert not (tmp_path / "runs").exists()


def write_rows(path, count):
    row = {f"metric_{n}": 0.123456789 for n in range(22)} | {"episode_return": 1.5}
    line = json.dumps(row)[:-1] + ', "env_steps": %d, "wall_seconds": %d}\n'
    with path.open("w") as file:
        file.writelines(line % (n, n) for n in range(1, count + 1))


def test_a_resume_parses_a_few_rows_however_many_there_are(tmp_path, monkeypatch):
    directory, parsed, loads = RunDirectory(tmp_path), [], json.loads
    write_rows(directory.metrics, 5000)
    directory.events.write_bytes(b"kept")
    kept = sum(map(len, directory.metrics.read_bytes().splitlines(keepends=True)[:3000]))
    monkeypatch.setattr(json, "loads", lambda line: parsed.append(line) or loads(line))
    log = metrics.MetricsLog(directory, Counters(metrics_bytes=kept, events_bytes=4))
    log.close()
    assert (log.last_env_steps, log.rewound_steps, len(parsed)) == (3000, 2000, 3)
    assert directory.metrics.stat().st_size == kept


@pytest.mark.full
@pytest.mark.skipif(not CAPPED, reason="needs prlimit")
def test_a_million_rows_are_plotted_within_a_gigabyte(tmp_path, copy, run_dir):
    write_rows(run_dir / "metrics.jsonl", 10**6)
    with Command(
        tmp_path, "-m", "qfleet", "plot", run_dir, prefix=["prlimit", f"--data={10**9}"]
    ) as command:
        assert command.finish() == 0, command.output
    (run_dir / "metrics.jsonl").unlink()


def test_an_empty_config_is_named(copy):
    (copy / "config.toml").write_text("")
    with pytest.raises(qfleet.InputError, match=r"config\.toml is empty"):
        qfleet.resume(copy)


@pytest.mark.parametrize(
    "text", ["{}", "[]", "null", '{"format_version": 1}', '{"format_version": 1, "env_steps": "a"}']
)
def test_a_summary_that_says_nothing_is_as_none(tmp_path, text):
    (tmp_path / "summary.json").write_text(text)
    assert RunDirectory(tmp_path).read_summary() is None


def test_a_run_goes_on_among_a_cloud_drives_copies(tmp_path):
    run = shutil.copytree(ROOT / "tests/data/format-1/embedded", tmp_path / "seed-0")
    finished, newest = summary_of(run), checkpoints_of(run)[-1]
    copies = [newest.with_stem(f"{newest.stem}{end}") for end in (" 2", " (1)", "-9")]
    for copy in copies:
        copy.write_text("Not yet downloaded.")
    shutil.copy(run / "policy.safetensors", newest.with_stem("learner-000099"))
    shutil.copytree(run, tmp_path / "seed-0 2")
    (run / "summary.json").write_text("{}")
    assert main(["resume", str(tmp_path)]) == 0
    assert summary_of(run)["learner_steps"] == finished["learner_steps"]
    assert all(copy.exists() for copy in copies)
    assert [seed.path for seed in RunDirectory(tmp_path).seeds()] == [run]


def test_a_file_of_another_kind_is_no_policy():
    with pytest.raises(qfleet.InputError, match=r"recording\.safetensors holds no policy"):
        qfleet.load(ROOT / "tests/data/format-1/recording.safetensors")


MOUNTED = """
import subprocess, qfleet
from tests.support import train_tiny
mount = lambda *words: subprocess.run(["mount", *words], check=True)
mount("-t", "tmpfs", "-o", "size=8m", "none", "disk")
train_tiny("disk/small")
mount("--bind", "-o", "ro", *["disk/small/checkpoints"] * 2)
try:
    qfleet.resume("disk/small", steps=800)
except qfleet.RunError as error:
    print(error)
"""


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="needs a mount namespace")
def test_a_small_disk_and_one_that_turns_read_only(tmp_path):
    (tmp_path / "disk").mkdir()
    namespace = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*namespace, "true"]).returncode:
        pytest.skip("no mount namespace can be made")
    with Command(tmp_path, "-c", MOUNTED, prefix=namespace) as command:
        assert command.finish() == 0, command.output
        assert re.search(r"needs 0\.0\d+ MB and leaves 67 spare.*checkpoints has 8", command.output)
        assert re.search(r"Cannot write .*learner-\d+.safetensors: Read-only", command.output)
