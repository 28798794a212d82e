"""Columns that came after the action are told from those that were known before it."""

import random

import pytest

import qfleet
from tests.logs import tabular
from tests.logs.tabular import NAMES, read, shuffled, wearing, without, write

COSTS = {"nothing": 0, "mail": 0.5, "coupon": 0.5}


def with_extra(tmp_path, cell_of):
    rows, totals, draw = tabular.offers(100), {}, random.Random(0)
    for row in rows:
        totals[row["customer"]] = totals.get(row["customer"], 0) + row["profit"]
        row["extra"] = cell_of(row, totals[row["customer"]], draw)
    return write(tmp_path / "log.csv", rows)


def names_in(log):
    return [column.name for column in log.spec.columns]


@pytest.mark.parametrize(
    ("cell_of", "reason"),
    [
        (lambda row, total, draw: row["profit"], "gives away the reward"),
        (lambda row, total, draw: 3 - 100 * row["profit"], "gives away the reward"),
        (lambda row, total, draw: total, "gives away the return up to and including"),
        (lambda row, total, draw: row["offer"].upper(), "gives away the action"),
        (lambda row, total, draw: COSTS[row["offer"]], "gives away the action"),
        (lambda row, total, draw: row["profit"] + COSTS[row["offer"]], "moves with the reward"),
        (lambda row, total, draw: row["profit"] + draw.gauss(0, 0.2), "moves with the reward"),
        (lambda row, total, draw: row["profit"] * len(row["offer"]), "moves with the reward"),
        (lambda row, total, draw: "good" if row["profit"] > 1 else "poor", "splits the rewards"),
    ],
)
def test_an_outcome_is_refused_until_the_user_says_which_it_is(tmp_path, cell_of, reason):
    path = with_extra(tmp_path, cell_of)
    with pytest.raises(qfleet.InputError, match=f"extra {reason}.*ignore=extra.*known=extra"):
        read(path, columns=NAMES)
    assert names_in(read(path, columns=NAMES | {"ignore": "extra"})) == ["segment", "fatigue"]
    assert names_in(read(path, columns=NAMES | {"known": "extra"}))[-1] == "extra"
    assert names_in(read(path, columns=NAMES, observation_keys=["extra"])) == ["extra"]


@pytest.mark.parametrize(
    "cell_of",
    [
        lambda row, total, draw: total - row["profit"],
        lambda row, total, draw: draw.random(),
        lambda row, total, draw: row["fatigue"] > 0.9,
    ],
)
def test_what_was_known_before_the_action_is_kept(tmp_path, capsys, cell_of):
    assert names_in(read(with_extra(tmp_path, cell_of), columns=NAMES))[-1] == "extra"
    assert not capsys.readouterr().err


def test_a_state_may_settle_the_reward(tmp_path):
    draw, rows = random.Random(0), without(wearing(200), "next_x")  # Running pays exactly x.
    assert names_in(read(write(tmp_path / "log.csv", rows))) == ["x"]
    rows = []
    for _ in range(2000):  # What a customer will spend is well known, and offers are at random.
        spend, action = draw.gauss(50, 10), draw.randrange(2)
        rows.append({"usual": spend, "action": action, "reward": draw.gauss(spend + 3 * action, 2)})
    assert names_in(read(write(tmp_path / "log.csv", rows), one_decision=True)) == ["usual"]


@pytest.mark.parametrize("spell", [float, lambda revenue: "yes" if revenue else "no"])
def test_an_exact_outcome_need_not_differ_by_action_on_average(tmp_path, spell):
    draw, rows = random.Random(0), []
    for _ in range(2000):  # Each offer suits one segment.
        segment, action = draw.randrange(2), draw.randrange(2)
        revenue = 10 * (draw.random() < (0.4 if segment == action else 0.1))
        rows.append({"segment": segment, "sale": spell(revenue), "action": action})
        rows[-1]["reward"] = revenue - action / 2
    with pytest.raises(qfleet.InputError, match="ignore=sale "):
        read(path := write(tmp_path / "log.csv", rows), one_decision=True)
    assert names_in(read(path, one_decision=True, columns={"ignore": "sale"})) == ["segment"]


def shop(holding_cost):
    """The logger mostly orders when the stock is low. An order arrives at once."""
    draw, rows = random.Random(0), []
    for episode in range(100):
        stock = draw.randrange(20)
        for step in range(20):
            order = draw.choice([0, 5, 10]) if draw.random() < 0.2 else 10 * (stock < 10)
            sold = min(stock + order, draw.randrange(1, 9))
            left = stock + order - sold
            rows.append({"episode": episode, "step": step, "stock": stock, "sold": sold})
            rows[-1] |= {"action": order, "reward": 3 * sold - order - holding_cost * left}
            stock = left
    return rows


@pytest.mark.parametrize(("holding_cost", "half_answer"), [(0.1, "ignore"), (1, "known")])
def test_an_outcome_does_not_hide_behind_the_state_that_the_logger_chose_by(
    tmp_path, holding_cost, half_answer
):
    path = write(tmp_path / "log.csv", shop(holding_cost))
    with pytest.raises(qfleet.InputError, match="ignore=stock,sold "):
        read(path)
    with pytest.raises(qfleet.InputError, match="ignore=sold "):
        read(path, columns={half_answer: "stock"})
    assert names_in(read(path, columns={"ignore": "sold"})) == ["stock"]


def test_a_cost_on_a_state_is_told_from_the_revenue_of_steady_customers(tmp_path):
    draw, patients, customers = random.Random(0), [], []
    for episode in range(200):
        x, level = draw.gauss(0, 15), draw.gauss(100, 20)
        for _ in range(10):
            action = int(x > -5) if draw.random() < 0.8 else draw.randrange(2)
            patients.append({"episode": episode, "x": x, "action": action, "reward": -x - action})
            x = draw.gauss(0.7 * x - 8 * action, 6)
            action = draw.randrange(2)
            revenue = draw.gauss(level + 8 * action, 9)
            customers.append({"episode": episode, "x": revenue, "action": action})
            customers[-1]["reward"] = revenue - 5 * action
    assert names_in(read(write(tmp_path / "log.csv", patients))) == ["x"]
    with pytest.raises(qfleet.InputError, match="ignore=x "):
        read(write(tmp_path / "log.csv", customers))


@pytest.mark.parametrize(
    ("name", "is_shuffled"),
    [("result", False), *((x, True) for x in ("new_x", "xAfter", "x_t1", "x'"))],
)
def test_the_next_state_under_another_name_is_no_feature(tmp_path, name, is_shuffled):
    rows = [{name: row.pop("next_x")} | row for row in wearing()]
    if is_shuffled:
        rows = without(shuffled(rows), "episode", "step")
    with pytest.raises(qfleet.InputError, match=f"{name} seems to be the next x .*next_x"):
        read(write(tmp_path / "log.csv", rows))


def test_lags_and_orders_on_their_way_are_no_next_states(tmp_path):
    draw, rows = random.Random(0), []
    for episode in range(30):
        prices, orders = [draw.random() for _ in range(11)], draw.choices(range(3), k=12)
        for step in range(10):
            seen = {"last_price": prices[step], "price": prices[step + 1]}
            seen |= {"arriving": orders[step], "shipped": orders[step + 1]}
            seen |= {"new_price": draw.random()}
            rows.append({"episode": episode, "step": step, **seen, "action": orders[step + 2]})
            rows[-1]["reward"] = draw.random()
    assert names_in(read(write(tmp_path / "log.csv", rows))) == list(seen)


@pytest.mark.parametrize("cues", [2, 3])
@pytest.mark.parametrize("spell", [int, "abc".__getitem__])
def test_a_cue_that_the_logger_mostly_follows_is_no_outcome(tmp_path, cues, spell):
    draw, rows = random.Random(0), []
    for _ in range(600):
        cue = draw.randrange(cues)
        action = cue if draw.random() < 0.3 else draw.randrange(cues)
        rows.append({"cue": spell(cue), "action": action, "reward": int(action == cue)})
    assert names_in(read(write(tmp_path / "log.csv", rows), one_decision=True)) == ["cue"]


def test_revenue_and_cost_that_make_the_reward_only_together(tmp_path):
    draw, rows = random.Random(0), tabular.offers(100)
    for row in rows:
        row["cost"] = len(row["offer"]) * draw.random()
        row["revenue"] = row["profit"] + row["cost"]
    with pytest.raises(qfleet.InputError, match="ignore=cost,revenue "):
        read(write(tmp_path / "log.csv", rows), columns=NAMES)


@pytest.fixture(scope="module")
def funnel(tmp_path_factory):
    """An e-mail brings visits, some visits convert, and only conversions spend."""
    draw, rows = random.Random(0), []
    for _ in range(6000):
        recency, action = draw.randrange(12), draw.randrange(2)
        visit = draw.random() < 0.1 + 0.1 * action + 0.01 * recency
        conversion = visit and draw.random() < 0.2
        rows.append({"recency": recency, "action": action, "visit": int(visit)})
        rows[-1] |= {"conversion": int(conversion), "spend": conversion * draw.uniform(20, 200)}
    return write(tmp_path_factory.mktemp("logs") / "funnel.csv", rows)


@pytest.mark.parametrize("reward", ["visit", "conversion", "spend"])
def test_each_stage_of_a_funnel_is_an_outcome(funnel, reward):
    others = ",".join(x for x in ("visit", "conversion", "spend") if x != reward)
    with pytest.raises(qfleet.InputError, match=f"ignore={others} "):
        read(funnel, columns={"reward": reward}, one_decision=True)
    log = read(funnel, columns={"reward": reward, "ignore": others}, one_decision=True)
    assert names_in(log) == ["recency"]


def test_under_a_logger_that_chose_at_random_only_an_outcome_differs_by_action(tmp_path):
    draw, rows = random.Random(0), []
    for _ in range(1000):
        action = draw.randrange(2)
        rows.append({"age": draw.random(), "seconds": draw.gauss(action, 1), "action": action})
        rows[-1] |= {"reward": draw.random(), "action_probability": 0.5}
    with pytest.raises(qfleet.InputError, match="ignore=seconds "):
        read(write(tmp_path / "log.csv", rows), one_decision=True)
    path = write(tmp_path / "log.csv", without(rows, "action_probability"))
    assert names_in(read(path, one_decision=True)) == ["age", "seconds"]


def test_a_column_named_done_is_no_observation(tmp_path):
    rows = [row | {"Done": row["step"] == 19} for row in without(tabular.play(20), "terminated")]
    with pytest.raises(qfleet.InputError, match="--columns terminated=Done"):
        read(path := write(tmp_path / "log.csv", rows))
    assert read(path, columns={"terminated": "done"}).terminated.all()
