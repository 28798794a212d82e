"""A user's rule for choosing actions, as a rival to a policy or as its opponent."""

import inspect
from collections.abc import Callable
from typing import Any

from qfleet.errors import InputError


class Rule:
    """A function of the observation, and of `info` if it names that.

    Make one for each episode: a class is then made anew, so that it can remember.
    """

    def __init__(self, name: str, given: Callable[..., Any]) -> None:
        self._name = name
        try:
            self._rule = given() if isinstance(given, type) else given
            signature = inspect.signature(self._rule)
            self._takes_info = "info" in signature.parameters
            signature.bind(None, **{"info": None} if self._takes_info else {})
        except TypeError as error:
            raise InputError(
                f"{name} cannot be called as a rule ({error}). Write it as "
                "`def rule(observation)` or `def rule(observation, info)`."
            ) from None

    def __call__(self, observation: Any, info: dict[str, Any]) -> Any:
        action = self._rule(observation, info=info) if self._takes_info else self._rule(observation)
        if action is None:
            raise InputError(f"{self._name} returned None, where it should return an action.")
        return action
