"""The report: whether what it says is true, and how a real browser shows it."""

import re
import shlex
import shutil

import numpy as np
import pytest

import qfleet
from qfleet.api import _given_run
from qfleet.cli import main
from qfleet.policy.evaluation import SavedRun
from qfleet.reporting.report.decisions import decisions_in_play
from qfleet.reporting.report.explanation import explain
from tests.runs.roads import TwoOfTen, tenders
from tests.support import ROOT, last_state, same_arrays, train_tiny

HOSTILE = '&lt;wrong $x^$ "'


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return train_tiny(
        tmp_path_factory.mktemp("runs") / "<img src=x onerror=alert(1)>",
        "tests.runs.roads:TwoOfTen",
        rule="tests.runs.roads:by_the_fourth",
        start_from_rule=False,
        measures=HOSTILE,
        steps=6000,
        samples_per_insert=16,
        batch_size=64,
        eval_every=2000,
        eval_episodes=300,
    )


def text_of(report):
    page = re.sub(r"(?s)<style>.*</style>|<[^>]*>", " ", report.path.read_text("utf-8"))
    return " ".join(page.split())


def test_the_explanation_finds_the_two_inputs_and_the_departures(result):
    """The best policy differs from the rule a quarter of the time, and gains 1 each time."""
    found = explain(decisions_in_play(SavedRun.of(_given_run(result, False), {}, with_rule=True)))
    shares = dict(found.importance)
    for name in ("observation[3]", "observation[7]"):
        assert shares.pop(name) == pytest.approx(1 / 3, abs=0.04)
    assert max(shares.values()) < 0.05
    assert found.departure_share == pytest.approx(0.25, abs=0.04)
    assert {(x.of_rule, x.of_policy) for x in found.departures} == {("0", "1"), ("1", "0")}
    assert all(0.3 < x.gain < 1.2 for x in found.departures)  # Its values are smoothed.
    grids = found.choice_map.grids
    if found.choice_map.x.name != "observation[3]":
        grids = {name: grid.T for name, grid in grids.items()}
    eighth, fourth = np.indices(grids["Policy"].shape)
    assert (grids["Policy"] == (fourth > eighth))[abs(fourth - eighth) > 1].all()
    assert (grids["Rule"] == (fourth >= len(fourth) // 2)).all()


def test_a_browser_shows_it_with_no_error_and_no_request(result):
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    report, heard = qfleet.report(result), []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 360, "height": 700}, offline=True)
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, lambda x: heard.append(getattr(x, "url", x)))
        page.goto(report.path.as_uri())
        assert heard == [report.path.as_uri()]
        lead = result.summary["lead_over_rule"]
        assert page.inner_text("h1").startswith(f"The policy beats the rule by {lead:.4g} ")
        assert HOSTILE in page.inner_text("table")
        assert result.run_dir.name in page.inner_text("header")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == 6
        assert all(widths)
        command = page.inner_text("pre")
    again = result.run_dir.with_name("again")
    assert main([*shlex.split(command)[1:], "--run-dir", str(again)]) == 0
    assert same_arrays(last_state(again), last_state(result.run_dir))


def test_it_takes_several_runs_and_another_rule(result, run_dir, tmp_path):
    def perfect(observation):
        return int(observation[3] > observation[7])

    untrained = train_tiny(run_dir, TwoOfTen, learning_rate=1e-9)
    assert "No rule was given" in qfleet.report(untrained).answer
    report = qfleet.report(result, untrained, rule=perfect, output=tmp_path / "both.html")
    assert report.answer.startswith("Of 2 runs, 0 beat the rule")
    assert "The policy is worse than the rule by" in text_of(report)


@pytest.mark.full
@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (tenders, {"rule": lambda decision: 0}, "options column[1]"),
        ("tests.envs.lists:Neighbour", {}, "inputs that matter"),
        ("tests.envs.lists:couriers", {}, "inputs that matter"),
        ("MinAtar/Breakout-v1", {}, "inputs that matter"),
        ("FrozenLake-v1", {}, "inputs that matter"),
        ("Pendulum-v1", {"agent": "bdq"}, "inputs that matter"),
        ("tests.agents.recall:Cue", {"memory": "gru", "batch_size": 4}, "What the policy does"),
        ("tests.agents.tasks:Pair", {}, "inputs that matter"),
        ("pettingzoo.classic.tictactoe_v3:env", {}, "inputs that matter"),
    ],
)
def test_any_kind_of_task_has_one(run_dir, env, settings, words):
    assert words in text_of(qfleet.report(train_tiny(run_dir, env, **settings)))


@pytest.mark.full
def test_a_logs_says_what_it_rests_on(run_dir, tmp_path):
    random = np.random.default_rng(0)
    rows = [(x, "ab"[a], float(a == (x > 0))) for x in random.normal(size=999) for a in (0, 1)]
    log = tmp_path / "log.csv"
    log.write_text("\n".join(["age,action,reward", *(",".join(map(str, x)) for x in rows)]))
    result = qfleet.train(data=log, one_decision=True, run_dir=run_dir, progress=False)
    text = text_of(qfleet.report(result))
    for words in ("held out from training", "A log cannot tell", "age"):
        assert words in text


@pytest.mark.full
def test_a_run_of_the_first_release_has_one(tmp_path):
    stored = next((ROOT / "tests/data/format-1").rglob("summary.json")).parent
    run = shutil.copytree(stored, tmp_path / "run")
    assert main(["report", str(run)]) == 0
    assert "The policy earns" in (run / "report.html").read_text("utf-8")
