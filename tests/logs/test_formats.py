"""A log in any format, and in folders of any mix, is the clean file's log."""

import datetime
import decimal
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet
import pytest
import xlsxwriter

import qfleet
from qfleet.config.config_file import read_config
from qfleet.logs import formats
from qfleet.logs.log_table import LogTable
from qfleet.logs.table_parts import part_of_columns
from tests.logs import writers
from tests.logs.tabular import read

TOWNS = ["España", "Zürich", "5 € store"]
ROWS = [
    {
        "episode": f"e{n // 2:02}",
        "step": n % 2,
        "town": TOWNS[n // 2 % 3],
        "net load": n * 7 % 11 / 4,
        "action": ["café", "thé"][n // 3 % 2],
        "reward": n * 5 % 13 - 2.5,
        "terminated": n % 2 == 1,
    }
    for n in range(24)
]
TEXT = writers.csv_text(ROWS)


def assert_holds_the_rows(log):
    columns = {column.name: column for column in log.spec.columns}
    cells = dict(zip(columns, log.observations["observation"].T.tolist(), strict=True))
    towns = [columns["town"].labels[int(index)] for index in cells.pop("town")]
    actions = log.spec.actions.decode(log.actions).tolist()
    found = zip(towns, cells.pop("net load"), actions, log.rewards.tolist(), strict=True)
    assert sorted(found) == sorted(tuple(row.values())[2:6] for row in ROWS)
    assert not cells
    assert log.steps.tolist() == [2] * 12


def saved(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    return writers.compressed(path, text.encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["log.csv", "LOG.CSV.GZ"])
def test_each_encoding_of_excel(tmp_path, name, encoding):
    assert_holds_the_rows(read(writers.compressed(tmp_path / name, TEXT.encode(encoding))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_one_accent_at_the_end_of_a_long_file(tmp_path, encoding):
    text = "town,reward\n" + "Leeds,1\n" * 150_000 + "Málaga,1\n"
    (path := tmp_path / "log.csv").write_bytes(text.encode(encoding))
    assert LogTable(path, "reward").text("town").labels.to_pylist() == ["Leeds", "Málaga"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["gôld", "España", "£3", "naïve", "10 °C"])
def test_a_config_is_decoded_as_a_log_is(tmp_path, word, encoding):
    (path := tmp_path / "run.toml").write_bytes(f'run_dir = "{word}"\r\n'.encode(encoding))
    assert str(read_config(path)["run_dir"]) == word


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz", ".zst", ".zip"])
def test_text_may_be_compressed(tmp_path, suffix):
    assert_holds_the_rows(read(saved(tmp_path / f"a.tsv{suffix}", writers.csv_text(ROWS, "\t"))))
    assert_holds_the_rows(read(saved(tmp_path / f"a.jsonl{suffix}", writers.json_lines(ROWS))))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.xz", "a.csv.zst", "a.csv.zip", "a.xlsx"])
def test_a_file_that_was_cut_short_is_refused(tmp_path, name):
    path = tmp_path / name
    whole = writers.workbook(path, Log=ROWS) if name == "a.xlsx" else saved(path, TEXT)
    path.write_bytes(whole.read_bytes()[:-30])
    with pytest.raises(qfleet.InputError, match="Cannot read"):
        read(path)


def test_a_header_may_be_wrapped(tmp_path):
    text = TEXT.replace("net load", '"net\nload"').replace("reward", '"Net\r\nPay"')
    assert_holds_the_rows(read(saved(tmp_path / "a.csv", text), columns={"reward": "net pay"}))


def test_a_workbook_gives_each_sheet_of_the_log_and_names_the_others(tmp_path, capsys):
    dated = [row | {"step": datetime.date(2025, 1, 6 + row["step"])} for row in ROWS]
    sheets = {"Notes": [{"Made by": "us"}], "Jan": dated[:10], "Feb": dated[10:]}
    assert_holds_the_rows(read(writers.workbook(tmp_path / "a.xlsx", top=2, **sheets)))
    assert "a.xlsx, sheet Notes" in capsys.readouterr().err
    sheets["Feb"][1] = dated[11] | {"reward": "lost"}
    with pytest.raises(qfleet.InputError, match="sheet Feb, row 5: reward is 'lost'"):
        read(writers.workbook(tmp_path / "a.xlsx", top=2, **sheets))


def test_cells_merged_down_a_column_share_their_value(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row("A1", ["size", "reward"])
        sheet.write_column("B2", [1, 2, 3])
        sheet.merge_range("A2:A3", 7)
    sizes = LogTable(tmp_path / "a.xlsx", "reward").numbers("size")
    np.testing.assert_equal(sizes, [7, 7, np.nan])


def test_json_may_nest_leave_out_keys_and_mix_types(tmp_path):
    records = [{"id": 2**70, "user": {"age": 3}, "x": 1}, {"id": 2**70 + 1, "x": "-", "late": 2}]
    table = LogTable(saved(tmp_path / "a.jsonl", writers.json_lines(records)), "x")
    assert table.text("id").labels.to_pylist() == [str(2**70), str(2**70 + 1)]
    found = [table.numbers(name) for name in ("user.age", "x", "late")]
    np.testing.assert_equal(found, [[3, np.nan], [1, np.nan], [np.nan, 2]])
    with pytest.raises(qfleet.InputError, match="line 3, is not a JSON object"):
        LogTable(saved(tmp_path / "a.jsonl", '{"x": 1}\n\n{"x": '), "x")


def test_a_folder_gives_every_table_and_names_what_is_none(tmp_path, capsys):
    saved(tmp_path / "a.csv", writers.csv_text(ROWS[:6]))
    saved(tmp_path / "b.txt", writers.csv_text(ROWS[6:12], "\t"))
    saved(tmp_path / "c.json", writers.json_lines(ROWS[12:18]))
    writers.workbook(tmp_path / "d.xlsx", Log=ROWS[18:])
    notes = {"README.txt": "Our log.", "about.json": '{\n"rows": 24\n}', "plan.md": "# Plan"}
    for name, text in (notes | {"_SUCCESS": "", "empty.csv": ""}).items():
        saved(tmp_path / name, text)
    assert_holds_the_rows(read(tmp_path))
    assert "'reward': README.txt, about.json, plan.md." in capsys.readouterr().err


def test_one_table_saved_in_two_formats_does_not_count_twice(tmp_path):
    saved(tmp_path / "log.csv", TEXT)
    writers.workbook(tmp_path / "log.xlsx", Log=ROWS)
    with pytest.raises(qfleet.InputError, match="would count twice"):
        read(tmp_path)


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_the_folders_of_hive_are_columns(tmp_path, kind):
    options = {"format": kind, "partitioning": ["town", "action"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(pa.Table.from_pylist(ROWS), tmp_path, **options)
    assert_holds_the_rows(read(tmp_path))


@pytest.mark.parametrize("closes_in", [3, 12, None])
@pytest.mark.parametrize("place", [0, 2, 7])
def test_a_stray_quote_swallows_no_rows(tmp_path, place, closes_in):
    rows = [[*line.split(","), "note"] for line in TEXT.splitlines()]
    rows[2][place] = '"' + rows[2][place]
    if closes_in:
        rows[closes_in][place] += '"'
    with pytest.raises(qfleet.InputError, match="line 3, opens a quote"):
        read(saved(tmp_path / "a.csv", "\n".join(map(",".join, rows))))


def test_inches_and_true_line_breaks_are_no_stray_quotes(tmp_path):
    notes = ["note", '5" pipe', '"Well, yes,\nand no, or, so"', '7" pipe', *["none"] * 21]
    text = "".join(f"{a},{b}\n" for a, b in zip(TEXT.splitlines(), notes, strict=True))
    assert_holds_the_rows(read(saved(tmp_path / "a.csv", text), columns={"ignore": "note"}))


@pytest.mark.parametrize("price", [pa.decimal128(9, 2), pa.float32()])
def test_parquet_types_are_read_as_their_values_in_a_csv_file(tmp_path, price):
    count, prices = 200, ["19.99", "4.10"]
    columns = {
        "episode": pa.array([10**30 + n for n in range(count)], pa.decimal128(38, 0)),
        "action": pa.array([decimal.Decimal(prices[n % 2]) for n in range(count)])
        .cast(pa.string())
        .cast(price),
        "reward": [n % 7 for n in range(count)],
        "terminated": [True] * count,
        "wait": pa.array([1500 * (n % 3) for n in range(count)], pa.duration("ms")),
        "token": pa.array([uuid.UUID(int=n << 7).bytes for n in range(count)], pa.binary(16)),
        "blob": [bytes([255, n]) for n in range(count)],
        "tags": pa.array([[("n", n)] for n in range(count)], pa.map_(pa.string(), pa.int64())),
        "visits": [[{"n": n}] for n in range(count)],
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    log = read(tmp_path / "a.parquet")
    assert len(log) == count
    assert log.spec.actions.labels == (4.1, 19.99)
    assert log.observations["observation"].tolist() == [[1.5 * (n % 3)] for n in range(count)]


def test_a_frame_is_read_as_its_csv_file(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(ROWS)
    frame["episode"] = [uuid.UUID(int=n // 2) for n in range(24)]
    frame["band"] = pandas.cut(frame.index % 5, [-1, 1, 4])
    frame["wait"] = pandas.to_timedelta(frame.index % 4 * 9 - 9, unit="h")
    frame["quarter"] = pandas.PeriodIndex(["2025Q1", "2025Q2", "2025Q3"] * 8, freq="Q")
    frame["odd"] = [1, "a", None, 2.5] * 6
    frame.to_csv(tmp_path / "a.csv", index=False)
    ours, expected = read(frame), read(tmp_path / "a.csv")
    assert ours.spec.columns == expected.spec.columns
    assert ours.spec.columns[2].labels == ("(-1, 1]", "(1, 4]")
    np.testing.assert_equal(ours.observations, expected.observations)


def test_python_objects_in_polars_are_read_by_their_text():
    polars = pytest.importorskip("polars")
    ids = polars.Series("episode", [uuid.UUID(int=n // 2) for n in range(24)], polars.Object)
    assert_holds_the_rows(read(polars.DataFrame(ROWS).with_columns(ids)))


def test_a_new_format_is_one_row_with_its_reader(tmp_path, monkeypatch):
    def read_feather(path, options):
        table = pyarrow.feather.read_table(path)
        columns = zip(table.column_names, table.columns, strict=True)
        return [part_of_columns(str(path), columns, options.mark)]

    feather = formats.FileFormat("Feather", (".feather",), read_feather)
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, feather))
    pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), tmp_path / "a.feather")
    assert_holds_the_rows(read(tmp_path / "a.feather"))
    assert_holds_the_rows(read(tmp_path))
