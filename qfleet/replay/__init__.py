"""Prioritised replay: one interface, an embedded table and a Reverb table."""
