"""What a cell means, to training and to a loaded policy alike, and which cells are not kept."""

import dataclasses
import datetime
import decimal
import functools
import json
import math
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import qfleet
from qfleet.envs.arrays import SpecError
from qfleet.logs.log_table import LogTable, write_frame
from qfleet.logs.reading import read_log_for
from qfleet.logs.serving import as_rows, flattened
from tests.logs import tabular, writers
from tests.support import ROOT

SOME_DAYS = [*(f"{n} days" for n in range(12)), "never"]


def numbers(tmp_path, cells, delimiter=",", beside="1", mark=None):
    rows = [{"x": cell, "reward": beside} for cell in cells]
    (path := tmp_path / "log.csv").write_text(writers.csv_text(rows, delimiter), "utf-8")
    table = LogTable(path, "reward", (), mark)
    assert table.is_numeric("x")
    return table.numbers("x").tolist()


@functools.cache
def noise(count):
    """A load, an action and a reward for each of so many rows."""
    random = np.random.default_rng(0)
    return [(random.normal(), "ab"[random.integers(2)], random.normal()) for _ in range(count)]


def log_with(tmp_path, cell_of, name="x", episodes=600, steps=1, **settings):
    """`cell_of` takes the number of the episode. The log's rows are in that order."""
    rows = []
    for index, (load, action, reward) in enumerate(noise(episodes * steps)):
        episode, step = divmod(index, steps)
        row = {"load": load, name: cell_of(episode), "action": action, "reward": reward}
        rows.append(row | {"terminated": step == steps - 1})
    return tabular.read(tabular.write(tmp_path / "log.csv", rows), **settings)


def served(spec, row):
    rows, _ = as_rows(row, spec)
    return flattened(rows, None, spec)["observation"][0].tolist()


@pytest.mark.parametrize(
    ("cell", "number"),
    [
        ("$276.16", 276.16),
        ("-$1,234.50", -1234.5),
        (" $(1,234.50)", -1234.5),
        ("($5)", -5),
        (" $-   ", 0),
        ("1000 EUR", 1000),
        ("USD 12", 12),
        ("1.234,5\N{NO-BREAK SPACE}€", 1234.5),
        ("1 234 567", 1234567),
        ("1'234.5", 1234.5),
        ("12,34,567", 1234567),
        ("7.3%", 0.073),
        ("12.5 kg", 12.5),
        ("\N{MINUS SIGN}1,5E-2", -0.015),
        ("TRUE", 1),
        ("-", math.nan),
        ("#DIV/0!", math.nan),
        ("1:30:00", 5400),
        ("0 days 00:00:01.500000", 1.5),
        ("-1 day, 23:00:00", -3600),
        ("PT1H30M", 5400),
    ],
)
def test_a_number_is_read_alike_in_training_and_by_a_policy(tmp_path, cell, number):
    log = log_with(tmp_path, lambda n: [2, cell, 3][n % 3], episodes=6)
    np.testing.assert_equal(log.observations["observation"][1, 1], np.float32(number))
    np.testing.assert_equal(served(log.spec, {"load": 0, "x": cell})[1], np.float32(number))


@pytest.mark.parametrize(
    ("cells", "delimiter", "beside", "expected"),
    [
        (["1,195", "850"], ";", "0.5", [1195, 850]),
        (["1,195", "850"], ";", "0,5", [1.195, 850]),
        (["1.195", "850"], "\t", "0,5", [1195, 850]),
        (["1.195", "850"], "\t", "0.5", [1.195, 850]),
        (["1.195", "850"], ",", "1", [1.195, 850]),
        (["1,195", "850.5"], ",", "1", [1195, 850.5]),
        (["1,195", "0,850"], ",", "1", [1.195, 0.85]),
        (["1.195", "2.000.000"], ";", "1", [1195, 2_000_000]),
    ],
)
def test_the_file_shows_what_a_mark_means(tmp_path, cells, delimiter, beside, expected):
    assert numbers(tmp_path, cells, delimiter, beside) == expected


@pytest.mark.parametrize(
    ("cell", "delimiter"), [("1,195", ";"), ("1.195", "\t"), ("1.195", ";"), ("1,195", ",")]
)
def test_a_mark_that_nothing_explains_is_refused_until_the_user_does(tmp_path, cell, delimiter):
    with pytest.raises(qfleet.InputError, match=r"line 3: x is .*thousands.*decimal_mark=point"):
        numbers(tmp_path, ["850", cell], delimiter)
    as_point, as_comma = (
        numbers(tmp_path, [cell], delimiter, mark=mark)[0] for mark in ("point", "comma")
    )
    assert (as_point, as_comma) == ((1195, 1.195) if "," in cell else (1.195, 1195))


def test_the_setting_that_the_refusal_names_settles_it(tmp_path):
    (path := tmp_path / "log.csv").write_text("x;action;reward\n1;a;1,195\n2;b;850\n")
    log = tabular.read(path, one_decision=True, columns={"decimal_mark": "point"})
    assert log.rewards.tolist() == [1195, 850]


def test_decimal_commas_in_one_column_put_the_points_of_another_in_doubt(tmp_path):
    rows = [{"text": "1.016", "number": 1.016, "reward": "0,5"}]
    table = LogTable(writers.workbook(tmp_path / "log.xlsx", Log=rows), "reward")
    assert table.numbers("number").tolist() == [1.016]
    with pytest.raises(qfleet.InputError, match="thousands"):
        table.numbers("text")


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_one_late_comma_does_not_turn_fractions_into_thousands(tmp_path, delimiter):
    with pytest.raises(qfleet.InputError, match="thousands"):
        numbers(tmp_path, ["1.195"] * 1200 + ["0,5"], delimiter, beside="0.5")


def test_amounts_in_two_units_are_not_mixed(tmp_path):
    with pytest.raises(qfleet.InputError, match=r"line 32: .* in €, while the column is in \$"):
        numbers(tmp_path, [f"${n}" for n in range(30)] + ["5 EUR"])
    spec = log_with(tmp_path, lambda n: f"${n % 9}").spec
    with pytest.raises(SpecError, match="in €"):
        served(spec, {"load": 0, "x": "€3"})
    log_with(tmp_path, lambda n: f"{n % 9} €")
    with pytest.raises(qfleet.InputError, match="has x in €"):
        read_log_for(spec, str(tmp_path / "log.csv"))


@pytest.mark.parametrize(
    "labels",
    [
        ["NAT", "nan", "EU"],
        ["NA", "None", "-", "x"],
        ["30 min", "2 h"],
        ["3G", "4G"],
        ["1.2.10"],
        SOME_DAYS,
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_label_is_a_label_however_it_looks(tmp_path, labels):
    log = log_with(tmp_path, lambda n: labels[n % len(labels)], episodes=80)
    assert log.spec.columns[1].labels == tuple(sorted(labels))
    for label in labels:
        assert served(log.spec, {"load": 0, "x": f" {label}"})[1] == sorted(labels).index(label)


def test_an_accent_is_one_however_it_is_encoded(tmp_path):
    spellings = ["caf\xe9", "cafe\u0301", "bar"]
    spec = log_with(tmp_path, lambda n: spellings[n % 3], episodes=6).spec
    assert spec.columns[1].labels == ("bar", "caf\xe9")
    assert [served(spec, {"load": 0, "x": x})[1] for x in spellings] == [1, 1, 0]


def test_a_policy_takes_the_python_values_that_training_took(tmp_path):
    rows = [
        {"wait": datetime.timedelta(minutes=n), "at": datetime.time(n), "tags": ["a", "b"][n % 2 :]}
        | {"price": decimal.Decimal(n) / 4, "user": {"Home": {"size": n}}, "seen": [n, -n]}
        | {"action": n % 2, "reward": n % 3, "terminated": True}
        for n in range(4)
    ]
    log = tabular.read(writers.parquet(tmp_path / "log.parquet", rows))
    expected = [[60 * n, 3600 * n, n % 2, n / 4, n, n, -n] for n in range(4)]
    assert log.observations["observation"].tolist() == expected
    assert [served(log.spec, row) for row in rows] == expected


def test_a_policy_is_not_left_to_guess_which_actions_are_allowed(tmp_path):
    spec = log_with(tmp_path, lambda n: "a|b", "allowed_actions", episodes=6).spec
    assert served(spec, {"load": 1, "allowed_actions": None}) == [1]
    with pytest.raises(SpecError, match="allowed_actions is missing"):
        served(spec, {"load": 1})


@pytest.mark.parametrize(
    "form",
    [
        *("%d-%b-%y", "%b %d, %Y", "%d %B %Y", "%m/%d/%y", "%d.%m.%y %H:%M", "%a, %d %b %Y"),
        *("%Y%m%d", "%Y-%m", "%b-%y", "%m/%Y", "%Y-W%W"),
    ],
)
def test_a_date_orders_steps_and_is_no_feature(tmp_path, form):
    days = [datetime.datetime(2024, 12, 25) + datetime.timedelta(31 * n) for n in range(6)]
    log = log_with(tmp_path, lambda n: days[n % 6].strftime(form))
    assert [column.name for column in log.spec.columns] == ["load"]
    order = LogTable(tmp_path / "log.csv", "reward").order("x")[:6]
    assert (np.diff(order) > 0).all()


@functools.cache
def scattered(n, low, high):
    return int(np.random.default_rng(n).integers(low, high))


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    ("name", "cell_of"),
    [
        ("contact", lambda n: f"person{n // 3}@example.com"),
        ("contact", lambda n: f"person{n % 3}@example.com"),
        ("holder", lambda n: f"Person {n // 8}"),
        ("holder", lambda n: scattered(n, 10**9, 10**10)),
        ("holder", lambda n: scattered(n // 3, 10**5, 10**6)),
        ("holder", lambda n: scattered(n, 0, 2**63)),
        ("holder", lambda n: f"{scattered(n, 0, 10**5):05}"),
        ("holder", lambda n: 1000 + n // 3),
        ("holder", lambda n: 10**30 + n),
        ("AccountNo", lambda n: scattered(n // 3, 0, 10**4)),
    ],
)
def test_identifiers_are_neither_features_nor_shown(tmp_path, capsys, name, cell_of, steps):
    log = log_with(tmp_path, cell_of, name, steps=steps)
    assert [column.name for column in log.spec.columns] == ["load"]
    said = capsys.readouterr().err
    assert f"identifiers: {name}." in said
    assert "erson" not in said


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    ("name", "cell_of"),
    [
        ("state", lambda n: f"State {n % 50}"),
        ("age", lambda n: scattered(n, 18, 90)),
        ("score", lambda n: n % 101),
        ("stock", lambda n: scattered(n, 0, 300)),
        ("income", lambda n: scattered(n // 3, 20_000, 150_000)),
        ("house_price", lambda n: scattered(n, 100_000, 900_000)),
        ("account_balance", lambda n: scattered(n, 0, 10**4)),
        ("spend_per_customer", lambda n: scattered(n, 0, 10**4)),
        ("days_as_customer", lambda n: scattered(n, 0, 3000)),
        ("followers_num", lambda n: scattered(n, 0, 3000)),
        ("list_price", lambda n: scattered(n // 4, 10_000, 60_000)),
        ("store_id", lambda n: 100 + n % 12),
    ],
)
def test_ordinary_categories_and_amounts_stay(tmp_path, name, cell_of, steps):
    _, column = log_with(tmp_path, cell_of, name, steps=steps).spec.columns
    assert (column.name, column.has_gaps) == (name, False)


def test_a_small_log_keeps_its_categories_and_not_its_names(tmp_path):
    _, site = log_with(tmp_path, lambda n: f"Site {n % 16}", episodes=60, steps=3).spec.columns
    assert len(site.labels) == 16
    assert len(log_with(tmp_path, lambda n: f"Person {n // 2}", episodes=60).spec.columns) == 1


@pytest.mark.parametrize(
    "settings", [{"observation_keys": ("load", "x")}, {"columns": {"known": "x"}}]
)
def test_a_column_that_the_user_names_keeps_its_numbers_and_rare_labels(tmp_path, settings):
    addresses = log_with(tmp_path, lambda n: f"person{n // 3}@example.com", **settings)
    assert len(addresses.spec.columns) == 1
    for cell_of in (lambda n: 1000 + n // 3, lambda n: f"Shop {n // 3}"):
        _, column = log_with(tmp_path, cell_of, **settings).spec.columns
        assert not column.has_gaps


@pytest.mark.filterwarnings("error")
def test_rare_labels_among_categories_count_as_empty_and_stay_private(tmp_path, capsys):
    log = log_with(tmp_path, lambda n: f"Person {n // 3}" if n < 30 else ["web", "shop"][n % 2])
    assert log.spec.columns[1].labels == ("shop", "web")
    assert np.isnan(log.observations["observation"][:30, 1]).all()
    assert math.isnan(served(log.spec, {"load": 0, "x": "Person 1"})[1])
    read_log_for(log.spec, str(tmp_path / "log.csv"))
    assert "Person" not in capsys.readouterr().err + json.dumps(dataclasses.asdict(log.spec))


def test_a_policy_from_a_table_acts_without_the_data_extra():
    program = (
        "import sys; sys.modules['pyarrow'] = None\n"
        "import qfleet.logs.reading\n"
        "print(qfleet.load('tests/data/format-1/cql')({'wear': 'new', 'age': 1}))"
    )
    said = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert said.strip() in tabular.ACTIONS


def test_the_copy_of_a_frame_holds_no_cell_of_an_unused_column(tmp_path):
    frame = pa.table({"x": [1], "Note": ["secret"], "user": [{"age": 3, "name": "secret"}]})
    write_frame(frame, path := tmp_path / "data.parquet", ["note", "user.name"])
    copied = pyarrow.parquet.read_table(path).to_pylist()
    assert copied == [{"x": 1, "Note": None, "user.age": 3, "user.name": None}]
