"""What `train` and `resume` give back."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qfleet.policy.loading import Policy


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run: where it is, how it ended, its metrics and its policy."""

    run_dir: Path
    summary: dict[str, Any]  # As in summary.json.
    # The settings that the caller gave. A file cannot hold a class from a notebook, so this does.
    given: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    @functools.cached_property
    def policy(self) -> "Policy":
        from qfleet.policy.loading import load

        return load(self.run_dir)
