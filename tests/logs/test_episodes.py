"""How a table's rows become episodes: their names, their order, their ends and their rewards."""

import datetime
import random

import numpy as np
import pytest

import qfleet
from qfleet.logs.log_checks import require_rewards_beside_actions, require_usable_ends
from qfleet.logs.reading import read_log_for
from qfleet.logs.table_layout import TableLayout
from tests.logs import tabular
from tests.logs.tabular import NAMES, read, shuffled, wearing, without, write


def checked(path, **settings):
    """The log that a run would train on, once all is checked."""
    log, columns = read(path, **settings), settings.get("columns", {})
    require_usable_ends(log, columns)
    require_rewards_beside_actions(log, columns)
    return log


def transitions_of(log):
    """Each as (x, action, reward, next x or None), sorted."""
    found = []
    for episode in log.episodes():
        x = episode.observations["observation"][:, 0].tolist()
        steps = zip(x, episode.actions, episode.rewards, x[1:], episode.discounts, strict=False)
        found += [(s, a, r, after if goes_on else None) for s, a, r, after, goes_on in steps]
    return sorted(found, key=lambda step: (*step[:3], step[3] is None, step[3] or 0))


def true_transitions(rows):
    steps = [(r["x"], r["action"], r["reward"], r["terminated"], r["next_x"]) for r in rows]
    return [(x, a, r, None if ends else after) for x, a, r, ends, after in sorted(steps)]


@pytest.mark.parametrize(
    ("arrange", "dropped", "is_whole"),
    [
        (list, (), True),
        (shuffled, (), True),
        (list, ("episode", "step"), True),
        (list, ("episode", "step", "truncated"), True),
        (shuffled, ("episode", "step"), False),
        (shuffled, ("episode", "step", "truncated"), False),
        (shuffled, ("step",), False),
        (lambda rows: rows[::-1], ("episode", "step"), False),
        (lambda rows: rows[::2], (), False),
    ],
)
def test_next_columns_are_the_next_observation(tmp_path, arrange, dropped, is_whole):
    rows = arrange(wearing())
    log = checked(write(tmp_path / "log.csv", without(rows, *dropped)))
    assert transitions_of(log) == true_transitions(rows)
    if "truncated" in dropped and is_whole:  # A new episode may begin where the last one stopped.
        assert log.is_whole.all()
    elif is_whole:
        assert log.score.mean == pytest.approx(sum(row["reward"] for row in rows) / 60)
    else:
        assert log.score is None


def test_a_missing_row_breaks_only_its_own_episode(tmp_path):
    rows = wearing()
    gone = next(x for x in rows if x["step"] == 3 and x["x"] != x["next_x"] and not x["terminated"])
    rows = [row for row in rows if row is not gone]
    log = read(write(tmp_path / "log.csv", rows))
    assert transitions_of(log) == true_transitions(rows)
    others = sum(row["reward"] for row in rows if row["episode"] != gone["episode"])
    assert log.score.mean == pytest.approx(others / 59)


@pytest.mark.parametrize(
    ("now", "then"), [("state", "Next State"), ("state", "state_next"), ("obs_0", "obs_next_0")]
)
def test_next_columns_may_be_text_under_other_spellings(tmp_path, now, then):
    rows = without(shuffled(wearing()), "episode", "step")
    spelled = [{now: "abcd"[row["x"]], then: "abcd"[row["next_x"]]} | row for row in rows]
    log = read(write(tmp_path / "log.csv", without(spelled, "x", "next_x")))
    assert transitions_of(log) == true_transitions(rows)


def test_loose_rows_need_all_of_the_next_observation_and_show_no_history(tmp_path):
    rows = [row | {"y": index % 5} for index, row in enumerate(wearing())]
    assert len(read(write(tmp_path / "log.csv", rows))) == 60
    path = write(tmp_path / "log.csv", without(shuffled(rows), "episode", "step"))
    with pytest.raises(qfleet.InputError, match="Add a column next_y, or add ignore=y"):
        read(path)
    with pytest.raises(qfleet.InputError, match="nothing to remember"):
        qfleet.train(data=path, run_dir=tmp_path / "run", columns={"ignore": "y"}, memory="gru")
    with pytest.raises(qfleet.InputError, match="terminated=done"):
        read(write(path, [{"done": row.pop("terminated")} | row for row in shuffled(rows[::2])]))


def test_a_next_column_that_is_not_the_next_step_does_not_break_episodes_up(tmp_path):
    draw = random.Random(0)
    rows = [row | {"next_x": draw.randrange(4)} for row in wearing()]
    with pytest.raises(qfleet.InputError, match=r"known=next_x .*ignore=next_x"):
        read(path := write(tmp_path / "log.csv", rows))
    for key, width in (("known", 2), ("ignore", 1)):
        log = read(path, columns={key: "next_x"})
        assert (len(log), len(log.spec.columns)) == (60, width)
        assert read_log_for(log.spec, path).checksum == log.checksum  # For a saved policy.


def treatments(length, prize, episodes=300):
    """Treating costs 0.1, and at the last step it wins the prize."""
    draw, rows = random.Random(0), []
    for episode in range(episodes):
        for step in range(length):
            action = draw.randrange(2)
            reward = action * (prize * (step == length - 1) - 0.1) + draw.gauss(0, 0.1)
            rows.append(
                {"episode": episode, "x": draw.random(), "action": action, "reward": reward}
            )
    return rows


@pytest.mark.parametrize(("length", "prize"), [(3, 5), (12, 5), (12, -5)])
def test_a_prize_in_the_last_row_is_not_dropped(tmp_path, length, prize):
    path = write(tmp_path / "log.csv", treatments(length, prize))
    with pytest.raises(qfleet.InputError, match=r"last rows are unlike.*ends=terminated"):
        checked(path)
    assert checked(path, columns={"ends": "terminated"}).transitions.sum() == 300 * length
    assert not checked(path, columns={"ends": "truncated"}).terminated.any()
    assert not checked(write(path, treatments(length, prize=0))).terminated.any()


def test_rare_prizes_in_last_rows_are_not_dropped(tmp_path):
    for place in (5, 2):
        rows = treatments(6, prize=0)
        for row in rows[place::300]:
            row["reward"] += 100
        path = write(tmp_path / f"{place}.csv", rows)
    assert not checked(path).terminated.any()
    with pytest.raises(qfleet.InputError, match="last rows are unlike"):
        checked(tmp_path / "5.csv")


def test_short_episodes_are_refused_for_the_share_of_steps_that_would_be_lost(tmp_path):
    rows = [row | {"x": row["x"] + n % 4} for n, row in enumerate(treatments(4, prize=0))]
    with pytest.raises(qfleet.InputError, match="last steps are 25% of all"):
        checked(write(tmp_path / "log.csv", rows))


def test_episodes_that_end_for_a_cause_in_their_state_need_saying_so(tmp_path):
    draw, rows = random.Random(0), []
    for episode in range(100):
        x = 0.0
        while abs(x) < 4:
            rows.append({"episode": episode, "x": x, "action": draw.randrange(2), "reward": 1})
            x += rows[-1]["action"] - 0.5 + draw.gauss(0, 0.5)
    with pytest.raises(qfleet.InputError, match=r"end in states unlike.*ends=terminated"):
        checked(write(tmp_path / "log.csv", rows))
    rows = without(tabular.play(100, lengths=range(5, 30)), "terminated")
    assert not checked(write(tmp_path / "log.csv", rows)).terminated.any()


def test_each_row_may_be_a_decision_of_its_own(tmp_path):
    rows = treatments(1, 5)
    named = checked(write(tmp_path / "log.csv", rows))
    assert (len(named), named.transitions.sum(), named.terminated.all()) == (300, 300, True)
    path = write(tmp_path / "log.csv", without(rows, "episode"))
    with pytest.raises(qfleet.InputError, match="--one-decision"):
        checked(path)
    assert checked(path, one_decision=True).checksum == named.checksum
    rows[1]["episode"] = 0  # As when a timestamp names the episodes, and two are the same.
    with pytest.raises(qfleet.InputError, match=r"Only 1 of the log's 300 steps.*--one-decision"):
        checked(write(path, rows))
    assert checked(path, one_decision=True).checksum == named.checksum


@pytest.mark.parametrize("names", ["subject,block", ["Subject", "block"]])
def test_several_columns_may_name_an_episode(tmp_path, names):
    rows = tabular.play(30)
    plain = read(write(tmp_path / "log.csv", rows))
    for row in rows:
        row["subject"], row["block"] = divmod(int(row.pop("episode")[1:]), 4)
    path = write(tmp_path / "log.csv", shuffled(rows))
    assert read(path, columns={"episode": names}).checksum == plain.checksum
    with pytest.raises(qfleet.InputError, match=r"repeats a step.*episode=subject,block"):
        read(path, columns={"episode": "subject"})


def in_files(folder, *parts):
    folder.mkdir()
    for number, rows in enumerate(parts):
        write(folder / f"{number}.csv", rows)
    return folder


def test_episodes_that_are_numbered_afresh_in_each_file_stay_apart(tmp_path):
    parts = [tabular.play(10, seed=seed) for seed in range(3)]
    truth = sorted(
        sum(x["reward"] for x in rows[n::][:20]) for rows in parts for n in range(0, 200, 20)
    )
    log = read(in_files(tmp_path / "steps", *parts))
    assert sorted(log.returns) == pytest.approx(truth)
    timed = [
        [row | {"step": 1000 * day + n} for n, row in enumerate(rows)]
        for day, rows in enumerate(parts)
    ]
    assert read(in_files(tmp_path / "times", *timed)).checksum == log.checksum
    folder = in_files(tmp_path / "bare", *(without(rows, "step") for rows in parts))
    with pytest.raises(qfleet.InputError, match=r"1.csv, line 2, .*episode=file,episode.*step=row"):
        read(folder)
    assert read(folder, columns={"episode": "file,episode"}).checksum == log.checksum
    assert read(folder, columns={"step": "row"}).steps.tolist() == [60] * 10
    revised = [row | {"reward": 0} for row in parts[0] if row["step"] > 15]
    for name, again in (("twice", parts[0][100:]), ("revised", revised)):
        with pytest.raises(qfleet.InputError, match="repeats a step"):
            read(in_files(tmp_path / name, parts[0], again))


def test_episodes_may_go_on_from_file_to_file(tmp_path):
    rows = [row | {"episode": n // 20} for n, row in enumerate(tabular.play(10))]
    whole = read(write(tmp_path / "log.csv", rows))
    halves = ([row for row in rows if row["step"] // 10 == half] for half in (1, 0))
    days = (without(rows[step::20], "step") for step in range(10))
    bare = without(rows, "step")
    assert read(in_files(tmp_path / "halves", *halves)).checksum == whole.checksum
    assert read(in_files(tmp_path / "cut", bare[:50], bare[50:])).checksum == whole.checksum
    assert read(in_files(tmp_path / "days", *days)).steps.tolist() == [10] * 10


def dated(rows, name, spell):
    first = datetime.datetime(2025, 1, 6)
    return [{name: spell(first + datetime.timedelta(weeks=row["step"]))} | row for row in rows]


@pytest.mark.parametrize("arrange", [lambda rows: rows[::-1], shuffled])
@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("date", lambda time: time.date()),
        ("sent", lambda time: time.strftime("%d.%m.%Y %H:%M")),
        ("timestamp", lambda time: time.toordinal() * 86400),
        ("sent", lambda time: time.strftime("%d/%m/%Y %H:%M:%S.250")),
        ("sent", lambda time: time.strftime("%Y%m%d")),
        ("sent", lambda time: time.strftime("%Y-W%W")),
    ],
)
def test_rows_that_go_back_in_time_are_refused_by_the_name_of_the_column(
    tmp_path, arrange, name, spell
):
    rows = without(dated(tabular.play(20), name, spell), "step")
    in_order = read(write(tmp_path / "log.csv", rows), columns={"ignore": name})
    path = write(tmp_path / "log.csv", arrange(rows))
    for columns in ({}, {"ignore": name}):
        with pytest.raises(qfleet.InputError, match=f"{name} goes back in time.* step={name} "):
            read(path, columns=columns)
    assert read(path, columns={"step": name}).checksum == in_order.checksum
    assert len(read(path, columns={"step": "row"})) == 20


MONTHS = [datetime.date(2023 + n // 12, 1 + n % 12, 1) for n in range(20)]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("EventTime", [1.7e9 + 3600 * n for n in range(20)]),
        ("week_of_year", range(20)),
        ("hour", [n % 8 for n in range(20)]),
        ("sent", [*MONTHS[:7], "", *MONTHS[8:]]),
        ("sent", ["n/a", *(x.strftime("%d/%m/%Y") for x in MONTHS[1:])]),
        *(("sent", [x.strftime(form) for x in MONTHS]) for form in ("%Y-%m", "%b-%y", "%B %Y")),
        ("sent", [(MONTHS[0] + datetime.timedelta(9 * n)).strftime("%b-%d") for n in range(20)]),
    ],
)
def test_newest_first_is_seen_under_any_name_and_spelling_of_time(tmp_path, name, cells):
    rows = without([row | {name: cells[row["step"]]} for row in tabular.play(20)], "step")
    assert len(read(write(tmp_path / "log.csv", rows))) == 20
    with pytest.raises(
        qfleet.InputError, match=f"{name} goes back in time.*step={name} .*step=row"
    ):
        read(write(tmp_path / "log.csv", rows[::-1]))


def test_countdowns_and_lengths_of_time_are_no_clocks(tmp_path):
    draw, rows = random.Random(0), tabular.play(20)
    for row in rows:
        row |= dict.fromkeys(["days_left", "time_to_expiry", "TimeRemaining"], 20 - row.pop("step"))
        row["lead_time"] = draw.random()
    assert len(read(write(tmp_path / "log.csv", rows))) == 20
    rows = [row | {"due": f"2025-03-{draw.randrange(10, 29)}"} for row in rows]
    with pytest.raises(qfleet.InputError, match=r"step=row .*step=due"):
        read(write(tmp_path / "log.csv", rows))


def test_a_step_that_falls_is_refused_where_only_flags_end_episodes(tmp_path):
    rows = without(tabular.play(20, terminated=True), "episode")
    assert len(read(write(tmp_path / "log.csv", rows))) == 20
    with pytest.raises(qfleet.InputError, match="step goes back in time"):
        read(write(tmp_path / "log.csv", rows[::-1]))


def test_other_times_beside_one_in_order_are_no_fault(tmp_path):
    draw, rows = random.Random(0), dated(tabular.play(20), "date", lambda time: time.date())
    rows = [
        row | {"due": f"2025-03-{draw.randrange(10, 29)}", "day": row["step"] % 7} for row in rows
    ]
    assert len(read(write(tmp_path / "log.csv", without(rows, "step")))) == 20
    assert len(read(write(tmp_path / "log.csv", without(rows, "step", "date", "due")))) == 20


@pytest.mark.parametrize(("offset", "where"), [(1, "before"), (-1, "after")])
def test_rewards_that_stand_a_row_away_from_their_actions(tmp_path, offset, where):
    rows = tabular.offers(100)
    plain = checked(write(tmp_path / "log.csv", rows), columns=NAMES)
    profits = np.roll(np.reshape([row["profit"] for row in rows], (100, 20)), offset, axis=1)
    profits[:, 0 if offset > 0 else -1] = 0
    moved = [row | {"profit": x} for row, x in zip(rows, profits.ravel(), strict=True)]
    path = write(tmp_path / "log.csv", moved)
    with pytest.raises(qfleet.InputError, match=f"row {where},.* reward_offset={offset} "):
        checked(path, columns=NAMES)
    log = checked(path, columns=NAMES | {"reward_offset": offset})
    kept = plain.times() != (19 if offset > 0 else 0)
    np.testing.assert_equal(log.rewards[log.is_step()], plain.rewards[kept])
    np.testing.assert_equal(log.actions[log.is_step()], plain.actions[kept])
    assert checked(path, columns=NAMES | {"reward_offset": 0}).steps.sum() == 2000


def test_a_saved_policy_may_trust_the_order_and_lack_what_its_run_ignored(tmp_path):
    log = read(write(tmp_path / "log.csv", rows := tabular.play(20)))
    rows = without([row | {"order_day": 20 - row["step"]} for row in rows], "step")
    path, layout = write(tmp_path / "log.csv", rows), TableLayout({"ignore": "note"})
    with pytest.raises(qfleet.InputError, match=r"Unknown column .* 'note'"):
        read_log_for(log.spec, path, layout, trusts_order=True)
    with pytest.raises(qfleet.InputError, match="order_day goes back in time"):
        read_log_for(log.spec, path, layout, allows_missing_columns=True)
    again = read_log_for(log.spec, path, layout, trusts_order=True, allows_missing_columns=True)
    assert again.checksum == log.checksum


def test_a_refusal_in_python_names_no_flag(tmp_path, monkeypatch):
    monkeypatch.delenv(qfleet.errors.CALLER_VARIABLE)
    with pytest.raises(qfleet.InputError, match='"ends": "terminated"') as caught:
        checked(write(tmp_path / "log.csv", treatments(3, prize=5)))
    assert "--" not in str(caught.value)
