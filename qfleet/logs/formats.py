"""Tells which sources are tables, without importing the libraries that read them."""

from pathlib import Path
from typing import Any

CSV, PARQUET, WORKBOOK, JSON_LINES = "CSV", "Parquet", "Excel", "JSON Lines"
_FORMATS = (
    dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], CSV)
    | dict.fromkeys([".parquet", ".pq"], PARQUET)
    | dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls"], WORKBOOK)
    | dict.fromkeys([".jsonl", ".ndjson", ".json"], JSON_LINES)
)
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")


def is_frame(source: Any) -> bool:
    """Of pandas or Polars."""
    return hasattr(type(source), "columns")


def uncompressed(path: Path) -> Path:
    """The path without the suffix of any compression."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path


def format_of(path: Path) -> str | None:
    """The format that a file's name shows. None if it is no table's."""
    return _FORMATS.get(uncompressed(path).suffix.lower())


def is_table_file(path: Path) -> bool:
    return format_of(path) is not None


def visible_files(folder: Path) -> list[Path]:
    """The files in a folder and below it, less hidden ones and those of Spark and Excel."""

    def is_hidden(name: str) -> bool:
        return name.startswith((".", "~", "_")) and "=" not in name

    return [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(map(is_hidden, file.relative_to(folder).parts))
    ]
