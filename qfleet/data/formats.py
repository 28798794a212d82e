"""Tells which sources are tables, without importing the library that reads them."""

from pathlib import Path
from typing import Any

from qfleet.errors import InputError

PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", *PARQUET_SUFFIXES)


def is_frame(source: Any) -> bool:
    """Of pandas or Polars."""
    return hasattr(type(source), "columns")


def is_table_file(path: Path) -> bool:
    return path.name.lower().endswith(TABLE_SUFFIXES)


def table_files(path: Path) -> list[Path]:
    """Those in a folder and below it, less hidden ones, notes, and the markers of Spark."""
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(filter(is_table_file, path.rglob("*")))
        if file.is_file() and file.suffix.lower() != ".txt"
        if not any(part.startswith((".", "_", "~")) for part in file.relative_to(path).parts)
    ]
    if not files:
        raise InputError(f"{path} holds no CSV or Parquet file.")
    return files
