"""Temporary: the old mutable interface, until its callers use `inspect`."""

import types
from typing import Any

from qfleet.envs.inspection import inspect


class EnvSource:
    def __init__(self, config: Any) -> None:
        pass

    def inspect(self, config: Any, bins: Any = None, branched: bool = False) -> Any:
        found = inspect(config, branched=branched)
        self.factory = found.factory
        return types.SimpleNamespace(**found._asdict(), action_mask=found.factory.action_mask)

    def __getattr__(self, name: str) -> Any:
        if name == "factory" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.factory, name)
