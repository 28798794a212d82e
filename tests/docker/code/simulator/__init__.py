"""A user's own package, which the containers find only in the mounted folder."""

from simulator.levers import Levers

__all__ = ["Levers"]
