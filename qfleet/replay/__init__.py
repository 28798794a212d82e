"""Prioritised replay: the items, the interface of a table, the embedded table and the limiter."""
