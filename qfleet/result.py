"""What `train` and `resume` give back."""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qfleet.config.settings import Config
    from qfleet.policy.loading import Policy


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run: where it is, how it ended, its metrics and its policy."""

    run_dir: Path
    summary: dict[str, Any]  # As in summary.json.
    # The resolved settings. Unlike config.toml, it holds the classes and lambdas that were given.
    config: "Config" = dataclasses.field(repr=False, compare=False)

    @functools.cached_property
    def policy(self) -> "Policy":
        from qfleet.policy.loading import load

        return load(self.run_dir)
