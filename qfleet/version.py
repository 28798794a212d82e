"""Nodes compare this, since they must all run the same code."""

VERSION = "0.1.0"
