"""The old signatures of `reading.py`, until their callers have switched."""

from typing import Any

from qfleet.logs import reading
from qfleet.logs.table_layout import TableLayout

load_new_log = reading.read_log


def _layout(layout: Any) -> TableLayout:
    columns = {k: x for k, x in layout.items() if k not in ("one_decision", "is_trained_on")}
    return TableLayout(columns, bool(layout.get("one_decision")))


def load_demonstrations(source: Any, spec: Any, layout: Any = None) -> Any:
    return reading.read_demonstrations(source, spec, _layout(layout or {}))


def load_log_for(spec: Any, source: Any, layout: Any) -> Any:
    trusts_order = bool(layout.get("is_trained_on"))
    return reading.read_log_for(spec, source, _layout(layout), trusts_order=trusts_order)
