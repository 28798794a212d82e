"""Writes rows of Python values in each format and dialect that a log may have."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet
import xlsxwriter


def csv_text(rows, delimiter=",", spell=str, **dialect):
    """`spell` writes a number."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, **dialect)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow([spell(x) if type(x) in (int, float) else x for x in row.values()])
    return text.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def compressed(path, data):
    """As the path's suffix says."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(path.stem, data)
    elif suffix == ".zst":
        path.write_bytes(pa.compress(data, "zstd", asbytes=True))
    else:
        compress = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
        path.write_bytes(compress.get(suffix, bytes)(data))
    return path


def parquet(path, rows):
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    return path


def workbook(path, top=0, **sheets):
    options = {"default_date_format": "dd-mmm-yy", "strings_to_formulas": False}
    with xlsxwriter.Workbook(path, options) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            if top:
                sheet.write(0, 0, "A title")
            for index, cells in enumerate([rows[0], *(row.values() for row in rows)]):
                sheet.write_row(top + index, 0, list(cells))
    return path
