"""Logs in tables, as people save them."""

import gzip
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import qfleet
from qfleet.logs.log import describe
from tests.logs import tabular
from tests.logs.tabular import read

CLEAN = """episode,step,plan,load,action,reward,terminated
a,1,gold,0.5,call,1.5,0
a,2,gold,,wait,-1,0
a,10,free,2.25,wait,4,1
b,1,,3,mail,0.25,0
b,2,free,5,call,7,0
"""
LINES = CLEAN.splitlines()
COLUMNS = {
    "episode": [*"aaabb"],
    "step": [1, 2, 10, 1, 2],
    "plan": ["gold", "gold", "free", None, "free"],
    "load": [0.5, None, 2.25, 3, 5],
    "action": ["call", "wait", "wait", "mail", "call"],
    "reward": [1.5, -1, 4, 0.25, 7],
    "terminated": [False, False, True, False, False],
}


def of_text(tmp_path, text, **settings):
    (path := tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read(path, **settings)


def with_column(name, *cells, text=CLEAN):
    return "".join(f"{a},{b}\n" for a, b in zip(text.splitlines(), (name, *cells), strict=True))


def assert_is_the_clean_log(log):
    cells = [[1, 0.5], [1, np.nan], [0, 2.25], [np.nan, 3], [0, 5]]
    np.testing.assert_equal(log.observations, {"observation": cells})
    assert [(x.name.lower(), x.labels) for x in log.spec.columns] == [
        ("plan", ("free", "gold")),
        ("load", ()),
    ]
    assert log.spec.actions.decode(log.actions).tolist() == COLUMNS["action"]
    assert log.rewards.tolist() == COLUMNS["reward"]
    assert (log.starts.tolist(), log.terminated.tolist()) == ([0, 3, 5], [True, False])
    assert (log.returns.tolist(), log.transitions.tolist()) == ([4.5, 7.25], [3, 1])


def with_steps(first, second, third):
    text = CLEAN.replace("a,10,", f"a,{third},")
    for name in "ab":
        text = text.replace(f"{name},1,", f"{name},{first},").replace(
            f"{name},2,", f"{name},{second},"
        )
    header, *lines = text.splitlines()
    return "\n".join([header, *reversed(lines)])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("0.5", '"0,5"').replace("2.25", '"2,25"'),
        "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in LINES),
        "\nCalls, by reward\n,,,\n\n" + "\n\n,,,,,,\n,,\n".join([LINES[0].upper(), *LINES[1:]]),
        "\n".join(f"{n or ''},{line}," for n, line in enumerate(LINES)),
        ",\n".join([*LINES, ""]).replace("terminated,", "terminated"),
        CLEAN.replace(",0\n", ",\n").replace(",1\n", ",Yes\n"),
        CLEAN.replace("gold,,", "gold,N/A,")
        .replace("-1", "\N{MINUS SIGN}1")
        .replace(",7,", ",+7E0,"),
        with_steps(0.5, 0.75, 1.5),
        with_steps(*(1_700_000_000 * 10**9 + x for x in range(3))),
        with_steps("2024-01-09", "2024-01-10 08:00", "2024-01-10T08:00:00.5"),
        with_steps(
            "2024-01-09T12:00:00+05:00", "2024-01-09T08:00:00Z", "2024-01-09T04:00:00-05:00"
        ),
        with_steps("9.1.2024", "10.01.2024 08:00", "1.2.2024"),
        with_steps("12/31/2023 11:00 AM", "12/31/2023 1:00 PM", "1/2/2024 9:00 AM"),
        with_column("visit", *(f"2024-01-0{day}" for day in range(1, 6))),
        with_column("next_load", "", 2.25, 1, 5, 1),
    ],
)
def test_every_way_of_saving_it_gives_the_same_log(tmp_path, text):
    assert_is_the_clean_log(of_text(tmp_path, text))


def test_parquet_gzip_and_folders_give_the_same_log(tmp_path):
    table = pa.table(COLUMNS | {"plan": pa.array(COLUMNS["plan"]).dictionary_encode()})
    pyarrow.parquet.write_table(table, tmp_path / "log.parquet")
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    (tmp_path / "parts/later").mkdir(parents=True)
    pyarrow.parquet.write_table(table.take([4, 0]), tmp_path / "parts/later/1.parquet")
    (tmp_path / "parts/0.csv").write_text("\n".join([LINES[0].title(), *LINES[2:5]]))
    (tmp_path / "parts/README.txt").write_text("Not a table.")
    for name in ("log.parquet", "log.csv.gz", "parts"):
        assert_is_the_clean_log(read(tmp_path / name))


def test_frames_give_the_same_log():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(COLUMNS).astype({"plan": "category"})
    frame["step"] = pandas.to_datetime(frame["step"], unit="D", utc=True)
    assert_is_the_clean_log(read(frame.iloc[::-1]))
    assert_is_the_clean_log(read(frame.set_index(["episode", "step"])))
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame(COLUMNS, strict=False).cast({"action": polars.Categorical})
    assert_is_the_clean_log(read(frame))
    assert_is_the_clean_log(read(frame.lazy()))


def test_columns_may_have_other_names_or_be_left_out(tmp_path):
    text = with_column("note", *"vwxyz").replace("episode", "Who").replace("reward", "net pay")
    columns = {"episode": "who", "reward": "Net Pay"}
    assert_is_the_clean_log(of_text(tmp_path, text, columns=columns | {"ignore": "note"}))
    assert_is_the_clean_log(
        of_text(tmp_path, text, columns=columns, observation_keys=("plan", "load"))
    )


def test_long_files_are_read_alike_in_every_block(tmp_path):
    loads = np.random.default_rng(0).normal(size=200_000).round(12)
    lines = [
        f"{n // 9};{n};{x:.12f};{n % 2};{n % 5}".replace(".", ",") for n, x in enumerate(loads)
    ]
    lines[-1], loads[-1] = "22222;199999;n/a;1;4", np.nan
    log = of_text(tmp_path, text := "\n".join(["episode;step;load;action;reward", *lines]))
    np.testing.assert_equal(
        np.sort(log.observations["observation"][:, 0]), np.sort(np.float32(loads))
    )
    with pytest.raises(qfleet.InputError, match="line 200001: load is 'high', which is not a"):
        of_text(tmp_path, text.replace("n/a", "high"))


def test_the_order_of_rows_changes_nothing(tmp_path):
    rows = tabular.play(30, lengths=(3, 12))
    first = read(tabular.write(tmp_path / "first.csv", rows))
    random.Random(0).shuffle(rows)
    second = read(tabular.write(tmp_path / "second.csv", rows))
    np.testing.assert_equal(vars(first), vars(second))
    assert first.checksum == second.checksum


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("a,10", "a,2"), "line 4, repeats a step of its episode.* line 3"),
        ("Title\n\n" + CLEAN.replace(",-1,", ",,"), "line 5: reward is '', which is not a number"),
        (CLEAN.replace(",7,", ",,"), "line 6: reward is ''"),
        (CLEAN.replace(",7,", ",inf,"), "line 6: reward is 'inf'"),
        (CLEAN.replace("mail", ""), "line 5: action is '', which is no action"),
        (CLEAN.replace("b,1", ",1"), "line 5: episode is '', which names no episode"),
        (CLEAN.replace("b,1", "b,"), "line 5: step is ''"),
        (CLEAN.replace(",1\n", ",2\n"), "line 4: terminated is '2', which is neither"),
        (CLEAN.replace(",7,0", ",7"), "line 6, has fewer cells"),
        (with_steps("01/02/2024", "02/01/2024", "03/03/2024"), "the day or the month first"),
        (with_steps("first", "second", "third"), "neither a number nor a time"),
        (with_column("action_probability", 1, 1, 0, 1, 1), "line 4: action_probability is '0'"),
        (
            with_column("allowed_actions", "", "call|mail", "", "", ""),
            "line 3.*allowed_actions forbids",
        ),
        (CLEAN.replace("reward", "pay"), "Its columns are episode, step.*--columns reward=NAME"),
        (CLEAN.replace("wait", "call").replace("mail", "call"), "only the action 'call'"),
        ("x,action,reward\n1,0,1\n2,1,1\n", "to tell episodes apart"),
        ("", "is empty"),
        (LINES[0], "only a header"),
    ],
    ids=lambda x: x[-30:],
)
def test_a_fault_is_named_with_its_row(tmp_path, text, cause):
    with pytest.raises(qfleet.InputError, match=cause):
        of_text(tmp_path, text)


def test_files_of_other_kinds_are_refused(tmp_path):
    (tmp_path / "log.parquet").write_text(CLEAN)
    (tmp_path / "log.xlsx").write_text(CLEAN)
    (tmp_path / "empty").mkdir()
    (tmp_path / "log.pdf").write_text(CLEAN)
    causes = {"log.parquet": "Cannot read", "log.xlsx": "Cannot read", "log.pdf": "no format"}
    for name, cause in (causes | {"empty": "no CSV", "gone.csv": "no such file"}).items():
        with pytest.raises(qfleet.InputError, match=cause):
            read(tmp_path / name)


@pytest.mark.parametrize("terminated", [0, 1])
def test_a_last_row_with_no_action_shows_where_the_episode_led(tmp_path, terminated):
    log = of_text(tmp_path, CLEAN.replace(",7,0", f",7,{terminated}") + "b,3,gold,9,,,\n")
    assert (log.steps.tolist(), log.transitions.tolist()) == ([3, 2], [3, 2])
    assert (log.returns.tolist(), log.terminated.tolist()) == ([4.5, 7.25], [True, terminated])


@pytest.mark.parametrize(
    ("cells", "actions"),
    [
        (["10", "2", "500"], [10, 2, 500]),
        (["1.0", "3.0", "2.0"], [1, 3, 2]),
        (["0.5", "-1", "0.50"], [0.5, -1, 0.5]),
        (["007", "7", "None"], ["007", "7", "None"]),
        (["=1+1", "<b>", "café"], ["=1+1", "<b>", "café"]),
    ],
)
def test_actions_keep_their_spelling(tmp_path, cells, actions):
    lines = "".join(f"{n},{cell},1,1\n" for n, cell in enumerate(cells))
    log = of_text(tmp_path, f"x,action,reward,terminated\n{lines}")
    assert log.spec.actions.decode(log.actions).tolist() == actions


@pytest.mark.parametrize(
    "text",
    [
        with_column("Allowed_Actions", "call|wait", "wait", "", "mail|fax", "call|mail"),
        with_column("menu", '"call, wait"', "wait", "", "mail", "call;mail"),
        with_column(
            "possible_actions", "\"['call', 'wait']\"", "['wait']", "", "[mail]", "call mail"
        ),
        with_column("action_mask", "1 0 1", "0 0 1", "1 1 1", "0 1 0", "1 1 0"),
        with_column(
            "allowed_wait,allowed_call,allowed_mail", "1,1,0", "1,0,0", "1,1,1", "0,0,1", "0,1,1"
        ),
    ],
)
def test_a_column_of_allowed_actions_is_a_mask(tmp_path, text):
    log = of_text(tmp_path, text)
    masks = [[1, 0, 1], [0, 0, 1], [1, 1, 1], [0, 1, 0], [1, 1, 0]]
    assert log.observations.pop("action_mask").tolist() == masks
    assert_is_the_clean_log(log)


def test_lists_in_parquet_are_vectors_or_allowed_actions(tmp_path):
    columns = {"seen": [[1.0, 2], [3, 4], [5, 6]], "legal_actions": [[0, 2], [1], [1, 2]]}
    columns |= {"action": [0, 1, 2], "reward": [1, 1, 1], "terminated": [0, 0, 1]}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "log.parquet")
    expected = {"observation": columns["seen"], "action_mask": [[1, 0, 1], [0, 1, 0], [0, 1, 1]]}
    np.testing.assert_equal(read(tmp_path / "log.parquet").observations, expected)


def test_identifiers_and_what_came_next_are_left_out(tmp_path):
    rows = tabular.play(30)
    for index, row in enumerate(rows):
        row |= {"serial": f"s{row['episode']}", "ticket": f"t{index}", "next_action": index % 2}
    assert [x.name for x in read(tabular.write(tmp_path / "log.csv", rows)).spec.columns] == [
        "wear"
    ]


def test_one_value_that_may_be_typed_in_two_ways_is_named(tmp_path, capsys):
    of_text(tmp_path, CLEAN.replace(",5,call", ",5,Call").replace("2,gold", "2,gold."))
    said = capsys.readouterr().err
    assert "line 2: action is 'call', which counts as another value than 'Call'" in said
    assert "line 3: plan is 'gold.', which counts as another value than 'gold'" in said


def test_a_line_break_in_a_cell_may_fall_on_any_border_between_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("qfleet.logs.csv_files._BLOCK_BYTES", 3)
    text = with_column("note", '"a\n\nb"', *"xxxx").replace("\nb,1", "\n\n\nb,1")
    assert_is_the_clean_log(of_text(tmp_path, text, columns={"ignore": "note"}))
    with pytest.raises(qfleet.InputError, match="line 10: reward"):
        of_text(tmp_path, text.replace(",7,", ",,"))


def test_the_spaces_are_shown(tmp_path):
    assert describe(of_text(tmp_path, CLEAN)).splitlines() == [
        "The log has 5 steps in 2 episodes, of which 1 terminate and the rest are cut off.",
        "  Observation: plan (one of 'free', 'gold', or empty), load (a number, or empty).",
        "  Actions: 'call', 'mail', 'wait'.",
    ]
