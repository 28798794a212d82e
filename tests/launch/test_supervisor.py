"""The supervisor and its restart policy, over forked workers with no engine."""

import pytest

from qfleet.errors import RunError
from qfleet.launch import supervisor
from qfleet.messages import Disconnected
from qfleet.system.restarts import Crash, RestartPolicy
from tests.support import Command

# In a process of its own, since this one has threads and may not fork.
PRELUDE = """
import os, pathlib, signal, time
from qfleet.system import interrupts
from qfleet.errors import InputError, RunError
from qfleet.launch import supervisor
from qfleet.launch.supervisor import supervise
from qfleet.launch.forking import ForkedWorker

def say(text):
    os.write(1, f"{text}\\n".encode())

def until_stopped(name, then=lambda: None):
    def role(parent):
        pathlib.Path(name).touch()
        while not interrupts.is_pending():
            time.sleep(0.01)
        say(f"{name} stops")
        then()
    return role

def after(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.01)

def run(*workers):
    try:
        with interrupts.held():
            supervise([ForkedWorker(n, role, "os", 2, saves) for n, role, saves in workers], bool)
    except (InputError, RunError) as error:
        say(f"{type(error).__name__}: {error}")
"""


def output_of(folder, script):
    with Command(folder, "-c", PRELUDE + script) as command:
        assert command.finish() == 0, command.output
        assert not command.survivors()
        return command.output


def test_workers_that_save_stop_last_and_one_that_is_stuck_is_killed(tmp_path):
    script = """
supervisor.SECONDS_TO_CLOSE = 1
run(
    ("replay", until_stopped("replay"), True),
    ("learner", until_stopped("learner", lambda: (time.sleep(1.5), say("saved"))), True),
    ("actor", until_stopped("actor", lambda: time.sleep(600)), False),
    ("first", lambda _: after("replay", "learner", "actor"), False),
)"""
    lines = output_of(tmp_path, script).splitlines()
    assert lines == ["actor stops", "learner stops", "saved", "replay stops"]


def test_a_worker_is_restarted_after_any_kind_of_death_until_its_limit(tmp_path):
    script = """
def role(parent):
    life = len(list(pathlib.Path().glob("life-*")))
    pathlib.Path(f"life-{life}").touch()
    assert parent.is_restart == bool(life)
    parent.set_max_restarts(3)
    if life < 2:
        os.kill(os.getpid(), [signal.SIGKILL, signal.SIGTERM][life])
        with interrupts.allowed():
            time.sleep(600)
    raise SystemExit("no licence") if life == 2 else KeyError("last")
run(("actor", role, False))"""
    output = output_of(tmp_path, script)
    assert "Restart 1 of 3. It was killed" in output
    assert "Restart 2 of 3. It was stopped by a signal" in output
    assert "SystemExit: no licence" in output.partition("Restart 3 of 3")[2]
    assert "KeyError: 'last'" in output.partition("RunError: The actor failed after 3")[2]


def test_the_error_of_a_worker_that_saves_outranks_what_others_heard_of_it(tmp_path):
    script = """
def refuse():
    raise InputError("the cause")
def hear(_):
    after("learner")
    raise RunError("hearsay")
run(("learner", until_stopped("learner", refuse), True), ("actor", hear, False))"""
    assert output_of(tmp_path, script).splitlines() == ["learner stops", "InputError: the cause"]


def test_restarts_are_bounded_for_each_worker_within_an_hour(monkeypatch):
    now = [0]
    monkeypatch.setattr(supervisor.time, "monotonic", lambda: now[0])
    policy = RestartPolicy()
    policy.allow("actor 0", 1, Crash("first"))
    policy.allow("actor 1", 1, Crash("second"))
    now[0] = 3601
    policy.allow("actor 0", 1, Crash("third"))
    with pytest.raises(RunError, match=r"(?s)actor 0 failed after 1 restart.*fourth"):
        policy.allow("actor 0", 1, Crash("fourth"))


def test_a_lost_connection_uses_up_no_restart_but_has_a_limit_too():
    policy = RestartPolicy()
    for _ in range(100):
        policy.allow("actor 0", 1, Disconnected("Gone."))
    policy.allow("actor 0", 1, Crash("first"))
    with pytest.raises(RunError, match="started over too often"):
        policy.allow("actor 0", 1, Disconnected("Gone."))


def test_a_token_that_only_the_worker_knows_is_in_none_of_its_errors(tmp_path):
    script = """
from qfleet.config.stored import restored_keywords

def failing(kind):
    def role(parent):
        raise kind(f"no access with {restored_keywords(keywords)['token']}")
    return role

keywords = {"token": "sk-4f9a71c20b6e"}
for kind in (PermissionError, InputError):
    run(("actor", failing(kind), False))
"""
    output = output_of(tmp_path, script)
    assert "PermissionError: no access with <env_kwargs.token>" in output
    assert "InputError: no access with <env_kwargs.token>" in output
    assert "4f9a71c20b6e" not in output
