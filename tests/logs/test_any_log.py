"""Properties of reading, over random logs and random bytes."""

import contextlib
import csv
import os
import random

import numpy as np
import onnx
import onnxruntime
import pytest

import qfleet
from qfleet.logs import cell_values
from qfleet.logs.log_table import LogTable
from qfleet.logs.serving import as_rows, flattened
from qfleet.policy.export.columns import ML_OPSET, column_inputs, joined_columns
from qfleet.policy.export.graph import Graph, tensor_info
from tests.logs import writers
from tests.logs.tabular import read

LABELS = ["NAT", "n/a", "São Paulo", 'a "b"', "x;y, z", "two\nlines", "=1+1", "€ zone", "nan"]
ACTIONS = [["wait", "café", "a, b"], [0, 1, 2], [4.99, 19.99, 1250.5]]


def random_rows(rng):
    """In the order of the log. Each holds a fraction, so that any file shows its decimal mark."""
    labels, actions = rng.sample(LABELS, 3), rng.choice(ACTIONS)
    rows = []
    for episode in range(rng.randint(3, 8)):
        length = rng.randint(2, 5)
        for step in range(length):
            rows.append(
                {
                    "episode": f"e{episode}",
                    "step": step,
                    "kind": rng.choice([*labels, None]) if step else labels[episode % 3],
                    "load": rng.choice([round(rng.gauss(0, 30), 3), None]) if step else 0.25,
                    "cost": rng.randrange(10**6) / 4,
                    "far": 1e9 + rng.randrange(99) / 8,
                    "is_new": rng.random() < 0.5,
                    "action": actions[len(rows) % 3],
                    "reward": rng.randrange(-999, 999) + 0.5,
                    "terminated": step == length - 1,
                }
            )
    return rows


def random_spelling(rng):
    """A way to write numbers, as some country does."""
    thousands, mark = rng.choice([("", "."), ("", ","), (",", "."), (".", ","), ("\xa0", ",")])
    marks = str.maketrans({",": thousands, ".": mark})
    return lambda number: f"{number:,}".translate(marks)


def write_in_any_way(rng, stem, rows, spell):
    kind = rng.choice(["csv", "csv", "csv", "parquet", "xlsx", "jsonl"])
    compression = rng.choice(["", "", ".gz", ".zip"])
    if kind == "parquet":
        writers.parquet(stem.with_suffix(".parquet"), rows)
    elif kind == "xlsx":
        writers.workbook(stem.with_suffix(".xlsx"), rng.choice([0, 2]), Log=rows)
    elif kind == "jsonl":
        text = writers.json_lines(rows)
        writers.compressed(stem.with_suffix(f".jsonl{compression}"), text.encode())
    else:
        dialect = {"quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
        dialect["lineterminator"] = rng.choice(["\n", "\r\n"])
        # An action is given back as the log spells it, so it is written without thousands.
        spelled = [row | {"action": str(row["action"])} for row in rows]
        if spell(0.5) == "0,5" and isinstance(rows[0]["action"], float):
            spelled = [row | {"action": row["action"].replace(".", ",")} for row in spelled]
        text = writers.csv_text(spelled, rng.choice(",;\t|"), spell, **dialect)
        text = rng.choice(["", "Our log, by week\n\n"]) + text
        data = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
        writers.compressed(stem.with_suffix(f".csv{compression}"), data)


def write_in_any_files(rng, folder, rows):
    """The rows in any order, dealt out to the files either one by one or by episode."""
    folder.mkdir()
    spell, count = random_spelling(rng), rng.randint(1, 3)
    episodes = sorted({row["episode"] for row in rows})
    rng.shuffle(episodes)
    splits_episodes = rng.random() < 0.5
    for index in range(count):
        if splits_episodes:
            own = rows[index::count]
        else:
            own = [row for row in rows if row["episode"] in episodes[index::count]]
        rng.shuffle(own)
        write_in_any_way(rng, folder / f"part{index}", own, spell)


def in_onnx(field, rows):
    """The field that an exported policy makes of its inputs."""
    kinds = column_inputs(field)
    graph = Graph(len(rows), next(iter(kinds)))
    output = tensor_info(joined_columns(graph, field), "float32", (len(rows), field.size))
    inputs = [tensor_info(name, kind, (len(rows),)) for name, kind in kinds.items()]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "columns", inputs, [output], graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", 17), ML_OPSET],
        ir_version=8,
    )
    given = {}
    for (name, kind), column in zip(kinds.items(), field.columns, strict=True):
        cells = [row[column.name] for row in rows]
        given[name] = np.array([x or "" for x in cells] if column.labels else cells, kind)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)[0]


@pytest.mark.filterwarnings("ignore:.*is empty")
@pytest.mark.parametrize("seed", range(40))
def test_a_log_is_the_same_however_it_is_written_and_wherever_it_is_read(tmp_path, seed):
    rng = random.Random(seed)
    rows = random_rows(rng)
    write_in_any_files(rng, tmp_path / "log", rows)
    log = read(tmp_path / "log", observation_keys=("kind", "load", "cost", "far", "is_new"))

    [field] = log.spec.fields
    labels = sorted({row["kind"] for row in rows} - {None})
    indices = {label: index for index, label in enumerate(labels)}
    cells = [[indices.get(x["kind"]), x["load"], x["cost"], x["far"], x["is_new"]] for x in rows]
    expected = (np.array(cells, float) - field.offset).astype(np.float32)
    assert field.columns[0].labels == tuple(labels)
    np.testing.assert_equal(log.observations[field.name], expected)
    assert log.spec.actions.decode(log.actions).tolist() == [row["action"] for row in rows]
    assert log.rewards.tolist() == [row["reward"] for row in rows]
    assert log.starts[:-1].tolist() == [n for n, row in enumerate(rows) if not row["step"]]

    served = flattened(as_rows(rows, log.spec)[0], None, log.spec)
    np.testing.assert_equal(served[field.name], expected)
    np.testing.assert_equal(in_onnx(field, rows), expected)


PIECES = [
    *"0123456789" * 2,
    *".,;|\t \"'-+()%$€:/_eE\n\r\x1b\xa0\ufeff\N{MINUS SIGN}\N{ARABIC-INDIC DIGIT THREE}²İ",
    *("000", "1,195", "1.195", "0.5", "e999", "9" * 30, "nan", "inf", "true", "n/a", " EUR", " kg"),
    *("12:30", "1 day, ", "PT", "H", "2024-01-05", "06-Jan-25", "1/2/24", "a@b.cd", "reward", '""'),
]


def random_cell(rng):
    return "".join(rng.choices(PIECES, k=rng.choice([1, 1, 1, 2, 2, 3, 6])))


def fuzz_cell(rng, path):
    """Training's quick paths in Arrow must agree with the reading of one cell."""
    cells = [random_cell(rng) for _ in range(rng.randint(1, 3))]
    rows = [{"x": cell, "reward": "1"} for cell in cells]
    path.write_bytes(writers.csv_text(rows, rng.choice(",;"), quoting=csv.QUOTE_ALL).encode())
    for cell in cells:
        with contextlib.suppress(cell_values.NotANumber):
            cell_values.number_of(cell)
    try:
        table = LogTable(path, "reward")
        numbers, (mark, _) = table.numbers("x"), table.notation("x")
    except qfleet.InputError:
        return
    np.testing.assert_equal(numbers, [cell_values.number_of(x, mark) for x in cells], repr(cells))


def fuzz_file(rng, path):
    """A valid file, damaged. Any error but an InputError is a crash."""
    rows = [{"step": n, "x": random_cell(rng), "reward": n / 2} for n in range(rng.randint(1, 4))]
    text = writers.csv_text(rows, rng.choice(",;\t|"), quoting=csv.QUOTE_NONNUMERIC)
    for _ in range(rng.randint(0, 4)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", random_cell(rng)]) + text[at + rng.randint(0, 9) :]
    data = bytearray(text.encode(rng.choice(["utf-8", "utf-8", "utf-16", "cp1252"]), "replace"))
    if data and rng.random() < 0.2:
        data[rng.randrange(len(data))] = rng.randrange(256)
    path.write_bytes(data)
    try:
        table = LogTable(path, "reward")
    except qfleet.InputError:
        return
    for name in table.names if len(table) else ():
        assert len(table.text(name).codes) == len(table)
        for reader in (table.is_numeric, table.is_date, table.numbers, table.order, table.flags):
            with contextlib.suppress(qfleet.InputError):
                reader(name)


@pytest.mark.parametrize("fuzz", [fuzz_cell, fuzz_file])
def test_any_input_gives_a_result_or_a_refusal(tmp_path, fuzz):
    for seed in range(int(os.getenv("FUZZ_INPUTS", "200"))):
        fuzz(random.Random(seed), tmp_path / "log.csv")
